"""Example jobs and their data."""

__all__: list[str] = []
