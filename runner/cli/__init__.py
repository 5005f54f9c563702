"""The `rowmill` command."""

from rowmill.runner.cli.dispatch import main

__all__ = ["main"]
