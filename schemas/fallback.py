"""An entry of `errors.fallback`: the row errors that it is for, and the settings that it changes."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from rowmill.schemas.errors import suggest
from rowmill.schemas.fields import Names, Section, wrong
from rowmill.schemas.keys import FALLBACK_SECTIONS

# The row errors that another model or other settings may avoid.
FALLBACK_CODES = (
    "cut_short", "bad_output", "prompt_too_long", "server_refused", "server_error", "context_full", "out_of_memory",
    "constraint_failed", "numerics", "worker_crashed", "worker_timeout", "tool_timeout", "tool_crashed",
    "environment_failed", "reply_too_long", "reply_not_text", "template_error", "null_value", "bad_value",
    "bad_messages", "bad_tools", "bad_setting", "bad_request", "unsupported_parameter", "unknown_token",
    "empty_prompt", "empty_continuation", "too_few_examples", "no_mask", "missing_image", "bad_image",
    "image_too_large", "image_outside_roots", "bad_conditioning", "no_placeholder", "missing_audio", "bad_audio",
    "audio_too_large", "audio_too_long", "audio_outside_roots",
)  # fmt: skip
# The row errors that arise before any setting of an entry is read.
INPUT_CODES = ("bad_json", "bad_csv", "bad_row", "bad_encoding", "upstream", "python_error")
_SHARED_SECTIONS = ("input", "task", "output", "params", "metrics", "errors", "budget", "xl_memory", "conditioning")

Changes = dict[str, Any] | None


class Fallback(Section):
    """Other settings for the rows that have failed in a named way. They are laid over the job's, as overrides are."""

    when: Annotated[Names, Field(min_length=1)]
    """The error codes of the rows to try again, such as `[cut_short, server_refused]`."""
    model: Changes = Field(None, repr=False)
    """Keys of `model` to change. Another `uri` does not inherit `revision` or `subfolder`."""
    prompt: Changes = None
    """Keys of `prompt` to change."""
    sampling: Changes = None
    """Keys of `sampling` to change, other than `n`."""
    episode: Changes = Field(None, repr=False)
    """Keys of `episode` to change."""
    hardware: Changes = None
    """Keys of `hardware` to change. A move to or from a server inherits none."""

    @property
    def changes(self) -> dict[str, dict[str, Any]]:
        """The sections that the entry gives, by name."""
        return {name: keys for name in FALLBACK_SECTIONS if (keys := getattr(self, name)) is not None}

    @model_validator(mode="before")
    @classmethod
    def _check_sections(cls, entry: Any) -> Any:
        for name in _SHARED_SECTIONS if isinstance(entry, dict) else ():
            if name in entry:
                allowed = ", ".join(FALLBACK_SECTIONS)
                raise wrong(name, f"it is the same for all attempts. Remove it; an entry may change {allowed}")
        return entry

    @model_validator(mode="after")
    def _check_codes(self) -> Self:
        for code in self.when:
            if code in INPUT_CODES:
                raise wrong("when", f"{code} comes with the input row, so every attempt would have it. Remove it")
            if code not in FALLBACK_CODES:
                raise wrong("when", f"no row error is called {code!r:.80}. {suggest(code, FALLBACK_CODES)}")
        return self
