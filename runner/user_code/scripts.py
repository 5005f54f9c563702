"""Finds the user's modules that a Python file imports, and runs the file with private copies of them."""

import ast
import importlib.util
import posixpath
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rowmill.schemas.digests import digest
from rowmill.schemas.layers import read_text

_MAX_LOADED_SCRIPTS = 32
# Held to run a user's Python or to look for its modules, since all threads share `sys.modules` and `sys.stdout`.
USER_CODE_LOCK = threading.RLock()


class Script:
    """A user's file, and the user's modules that it imports, directly or not.

    Those modules are made from the text in `imported`, for this script alone. So two scripts may each have a
    `helpers.py`, and neither gets a copy that this process imported before an edit.
    """

    def __init__(self, file: str, source: str, folders: list[str]) -> None:
        """Runs nothing. Imports are looked for in `folders`, and on `sys.path`."""
        self.file, self.source, self.folders = file, source, folders
        self.module: ModuleType | None = None
        self._modules: dict[str, ModuleType] = {}
        self._outer_path: set[str] = set()
        with USER_CODE_LOCK:
            self._find_imports()

    def run(self) -> ModuleType:
        module = ModuleType(f"rowmill_user_{digest(self.file, self.source)}")
        module.__file__ = self.file
        sys.modules[module.__name__] = module
        exec(compile(self.source, self.file, "exec", dont_inherit=True), vars(module))
        return module

    @contextmanager
    def imports(self) -> Iterator[None]:
        """Swap the private modules into `sys.modules`, and those of the same names out. Needs `USER_CODE_LOCK`."""
        hidden = {name: sys.modules.pop(name) for name in self.specs if name in sys.modules}
        self._outer_path = set(sys.path)
        sys.path += [folder for folder in self.folders if folder not in self._outer_path]
        sys.modules.update(self._modules)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            self._follow_path()
            sys.meta_path.remove(self)
            sys.path[:] = [folder for folder in sys.path if folder in self._outer_path or folder not in self.folders]
            self._modules = {name: sys.modules.pop(name) for name in self.specs if name in sys.modules}
            sys.modules.update(hidden)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """The hook of `sys.meta_path`."""
        self._follow_path()
        return self.specs.get(name)

    def _follow_path(self) -> None:
        """Take in the folders that the script has added to `sys.path`."""
        known = {*self._outer_path, *self.folders}
        if added := [folder for folder in sys.path if folder not in known and not is_library(f"{folder}/_")]:
            self.folders = [*added, *self.folders]
            self._find_imports()

    def _find_imports(self) -> None:
        importlib.invalidate_caches()
        # The user's modules, and their source text, by name.
        self.specs: dict[str, ModuleSpec] = {}
        self.imported: dict[str, str] = {}
        pending = self._imported_names(self.source, "")
        while pending:
            name = ""
            for part in pending.pop().split("."):
                name = f"{name}.{part}" if name else part
                if name in self.specs:
                    continue
                if (spec := self._user_spec(name)) is None:
                    break
                self.specs[name] = spec
                if isinstance(spec.loader, _TextLoader):
                    self.imported[name] = spec.loader.text
                    pending += self._imported_names(spec.loader.text, spec.parent or "")

    def _imported_names(self, source: str, package: str) -> list[str]:
        """Dotted names from all imports, those inside functions too. The last part of one may be no module."""
        names: list[str] = []
        with suppress(SyntaxError, ValueError, RecursionError):  # Running the file reports these.
            for node in ast.walk(ast.parse(source)):
                match node:
                    case ast.Import():
                        names += [alias.name for alias in node.names]
                    case ast.ImportFrom() if node.level <= package.count(".") + bool(package):
                        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                        names += [f"{base}.{alias.name}" for alias in node.names]
                    case ast.Call(args=[name, *_]) if ast.unparse(node.func).endswith(("import_module", "__import__")):
                        names += [str(name.value)] if isinstance(name, ast.Constant) else self._modules_nearby()
        return names

    def _modules_nearby(self) -> list[str]:
        """What an import by a computed name may mean."""
        roots, patterns = map(Path, self.folders), ("*.py", "*/*.py")
        files = (file.relative_to(root) for root in roots for pattern in patterns for file in root.glob(pattern))
        return [".".join(file.with_suffix("").parts) for file in files]

    def _user_spec(self, name: str) -> ModuleSpec | None:
        """None for a library, and for a module that is absent or compiled."""
        parent, _, last = name.rpartition(".")
        if parent:
            spec = PathFinder.find_spec(last, self.specs[parent].submodule_search_locations or [])
        else:
            spec = find_top_module(name)
            if is_library_module(name, spec) or name == "__main__":
                return None
            # A file beside the script wins over the user's other modules, but a mere folder does not.
            beside = PathFinder.find_spec(name, self.folders)
            spec = beside if beside and (beside.origin or not (spec and spec.origin)) else spec
        if spec and spec.origin is None:
            namespace = ModuleSpec(name, None)
            namespace.submodule_search_locations = list(spec.submodule_search_locations or ())
            return namespace
        if spec and spec.origin and spec.origin.endswith(".py"):
            return importlib.util.spec_from_file_location(name, spec.origin, loader=_TextLoader(name, spec.origin))
        return None


class _TextLoader(SourceFileLoader):
    """Reads a module's file at once, and never its cached bytecode, which misses two edits within a second."""

    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, path)
        self.text = read_text(path)

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)


# By file, the least recently used first.
_scripts: dict[str, Script] = {}


def current_script(file: str) -> Script:
    """A file may load a model at its top, so its Script is kept until it or one of its imports is edited."""
    source = read_text(file)
    with USER_CODE_LOCK:
        script = _scripts.pop(file, None)
        if not script or (source, Script(file, source, script.folders).imported) != (script.source, script.imported):
            script = Script(file, source, [] if "://" in file else [posixpath.dirname(file)])
        _scripts[file] = script
        if len(_scripts) > _MAX_LOADED_SCRIPTS:
            del _scripts[next(iter(_scripts))]
    return script


def find_top_module(name: str) -> ModuleSpec | None:
    """The spec that this process has or would find for an undotted name. Imports nothing."""
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # The name is empty, or its module has no spec.
        return None


def is_library_module(name: str, spec: ModuleSpec | None) -> bool:
    files = [spec.origin] if spec and spec.origin else (spec and spec.submodule_search_locations) or []
    return name == "rowmill" or any(map(is_library, files))


def is_library(file: str) -> bool:
    """Whether a module's file belongs to Python or to an installed package. An editable install is the user's."""
    return file in ("built-in", "frozen") or any(map(_holds_libraries, Path(file).parents))


@cache
def _holds_libraries(folder: Path) -> bool:
    if folder.name in ("site-packages", "dist-packages") or folder == Path(sysconfig.get_path("stdlib")):
        return True
    return str(folder) in sys.path and any(folder.glob("*.dist-info"))  # As after `pip install --target`.
