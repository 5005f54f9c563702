"""The `rowmill` command."""

from collections.abc import Sequence

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    # Ctrl-C may come during the imports, before there is a handler for it.
    try:
        from rowmill.runner.cli.dispatch import run_command_line

        return run_command_line(argv)
    except KeyboardInterrupt:
        return 130
