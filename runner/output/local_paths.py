"""Keeps the folders of this machine out of a page that is meant to be passed on."""

import json
import posixpath
import re
from typing import Any

from rowmill.schemas.keys import is_literal, leaves

_ABSOLUTE = re.compile(r"(?:file://)?(/[^/\s].*)")
_ELIDED = "…/"


class LocalPaths:
    def __init__(self, settings: dict[str, Any]) -> None:
        # The job's, with each absolute path cut down to its last name.
        self.settings = json.loads(json.dumps(settings))
        folders = set()
        for container, name, key in leaves(self.settings):
            is_text = is_literal(key) and key != ("sampling", "json_schema")
            if not is_text and (path := _ABSOLUTE.fullmatch(str(container[name]))):
                folder, last = posixpath.split(path[1].rstrip("/"))
                container[name] = _ELIDED + last
                # A pattern's matches begin with its plain part.
                folders.add(re.sub(r"/[^/]*[*?\[].*", "", folder) or folder)
                folders.add(folder)
        known = "|".join(map(re.escape, sorted(folders - {"/"}, key=len, reverse=True))) or "(?!)"
        self._folders = re.compile(rf"(?<![\w.])(?:{known})/")

    def shorten(self, value: Any) -> Any:
        """A text that may name files in those folders."""
        return self._folders.sub(_ELIDED, value) if type(value) is str else value
