"""The decoders that rowmill computes itself: their table, their shapes, and their weights."""
