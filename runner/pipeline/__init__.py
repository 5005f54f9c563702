"""One shard from storage to storage: read, prepare, run, write."""
