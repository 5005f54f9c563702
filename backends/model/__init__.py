"""Reads a model's files, config, weights and tokenizer, for any back end."""
