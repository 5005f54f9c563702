"""The `rowmill` command."""

import gc
from collections.abc import Sequence

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    # Collections would walk through torch and transformers again and again while those are imported.
    gc.set_threshold(200_000, *gc.get_threshold()[1:])
    # Ctrl-C may come during the imports, before there is a handler for it.
    try:
        from rowmill.runner.cli.dispatch import run_command_line

        return run_command_line(argv)
    except KeyboardInterrupt:
        return 130
