"""The torch back end: rowmill's packed engine, or a model's transformers code in padded batches."""
