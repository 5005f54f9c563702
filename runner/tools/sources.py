"""Imports the user's modules from the text that was versioned, so their files may be edited or absent."""

from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any, NamedTuple


class ModuleSource(NamedTuple):
    """One of the user's modules."""

    # None for a package without an `__init__.py`.
    file: str | None
    text: str
    # The folders of a package's modules. None for any other module.
    folders: list[str] | None = None


class SourceFinder:
    """A hook of `sys.meta_path`."""

    def __init__(self, sources: dict[str, ModuleSource]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (source := self._sources.get(name)) is None:
            return None
        spec = ModuleSpec(name, _Loader(name, source.file, source.text) if source.file else None, origin=source.file)
        spec.has_location, spec.submodule_search_locations = bool(source.file), source.folders
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: str, text: str) -> None:
        super().__init__(name, file)
        self._text = text

    def get_source(self, fullname: str) -> str:
        return self._text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._text, self.path, "exec", dont_inherit=True)
