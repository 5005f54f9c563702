"""What ends a run: the manifest, the report and `_SUCCESS`."""
