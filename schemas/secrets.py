"""Keeps credentials out of messages and stored files."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# Shorter values, such as "1" or "cpu", would match ordinary text, and are no credentials.
_SHORTEST_SECRET = 6
_CREDENTIAL = re.compile(r"(?i)(api[_-]?key|access[_-]?key|secret|password|authorization|credentials?|token)$")
_URI_LOGIN = re.compile(r"(?<=://)[^/@\s:]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/@\s]+@")
_URI_QUERY = re.compile(r"(\w://[^\s?'\"]*)\?[^\s'\"=]*=[^\s'\"]*")


def body_credentials(value: Any) -> list[str]:
    """The texts in a server's `extra_body` that their field's name marks as secret."""
    if isinstance(value, list):
        return [text for item in value for text in body_credentials(item)]
    fields = value.items() if isinstance(value, dict) else ()
    return [text for name, item in fields for text in ([item] if is_credential(name, item) else body_credentials(item))]


def is_credential(name: Any, value: Any) -> bool:
    return isinstance(value, str) and bool(_CREDENTIAL.search(str(name)))


def without_credentials(value: Any, stand_in: str | None = "***") -> Any:
    """A server's `extra_body` with `stand_in` for each credential, or for None without their fields."""
    if isinstance(value, list):
        return [without_credentials(item, stand_in) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: stand_in if is_credential(name, item) else without_credentials(item, stand_in)
        for name, item in value.items()
        if stand_in or not is_credential(name, item)
    }


def hide_uri_secrets(text: str) -> str:
    """Remove passwords and the query strings of signed links."""
    return _URI_QUERY.sub(r"\1?***", _URI_LOGIN.sub("***@", text))


class Redactor:
    """Replaces environment values by the `${oc.env:NAME}` that read them, and storage options by stars."""

    def __init__(self, environment: Mapping[str, str], storage_options: Sequence[Any]) -> None:
        stand_ins = dict.fromkeys(_strings(storage_options), "***")
        stand_ins |= {value: f"${{oc.env:{name}}}" for name, value in environment.items()}
        self._stand_ins = {secret: text for secret, text in stand_ins.items() if len(secret) >= _SHORTEST_SECRET}
        # An error may quote a secret with escapes.
        self._stand_ins = {repr(secret)[1:-1]: "***" for secret in self._stand_ins} | self._stand_ins
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._stand_ins, key=len, reverse=True))))

    def clean(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.clean(item) for item in value]
        if not isinstance(value, str):
            return value
        if self._stand_ins:
            value = self._pattern.sub(lambda match: self._stand_ins[match[0]], value)
        return hide_uri_secrets(value)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
        # A connection string, or a signed query: an error may quote one of its values alone.
        yield from re.findall(r"(?i)(?:key|sig|signature)=([^;&]+)", value)
        # OAuth's CLIENT:SECRET, whose halves are sent apart.
        yield from re.findall(r"^[\w.-]+:(\S+)$", value) if "://" not in value else ()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
