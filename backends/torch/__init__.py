"""The torch back end: the packed decoder and left-padded transformers models."""
