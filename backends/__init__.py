"""Requests in, results out. Knows models and devices; knows nothing of datasets, shards or Parquet."""

__all__: list[str] = []
