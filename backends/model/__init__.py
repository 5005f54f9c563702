"""A model as files, a config, weights and a tokenizer, whatever runs it."""
