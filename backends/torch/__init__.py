"""The torch back end: opens the packed engine, or a model's own code in padded batches."""
