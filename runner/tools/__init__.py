"""Describes and runs an episode's tools, its environment and its MCP servers, always in processes of their own.

`inspection` finds the tools, and `toolbox` runs them through `processes`. The other end is `host`, a fork server with
one of two programs, `python_tools` or `mcp_tools`. That end imports nothing of rowmill outside this folder.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rowmill.runner.tools.replies import ToolFailure, ToolReply

if TYPE_CHECKING:
    from rowmill.runner.tools.inspection import Toolset, inspect_tools
    from rowmill.runner.tools.toolbox import Toolbox, ToolSession

__all__ = ["ToolFailure", "ToolReply", "ToolSession", "Toolbox", "Toolset", "inspect_tools"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the fork server stays small.
    if name in __all__:
        module = "inspection" if name in ("Toolset", "inspect_tools") else "toolbox"
        return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
