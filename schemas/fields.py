"""The base class and the value types that the sections of a job share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError

# In a job given as a dict, a function is replaced by the text `callable://MODULE:NAME`.
CALLABLE = "callable://"


class Section(BaseModel):
    """A frozen group of settings. The docstring under a field is its description in the JSON Schema and the docs."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        defer_build=True,
    )
    # By key: the value that `auto` stands for, unless the model or the prompt calls for another.
    usual: ClassVar[dict[str, Any]] = {}

    def departures(self) -> dict[str, Any]:
        """The settings that have neither their default nor their usual value, as JSON data."""
        values = self.model_dump(mode="json", exclude_defaults=True)
        return {key: value for key, value in values.items() if key not in self.usual or value != self.usual[key]}


class StorageSection(Section):
    """A section with a URI on an fsspec file system."""

    storage_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """Passed to the fsspec file system. Never written to logs or results."""


def wrong(key: str, reason: str) -> PydanticCustomError:
    """An error that a section's validator raises about one of its keys."""
    return PydanticCustomError("wrong_key", "{key}: {reason}", {"key": key, "reason": reason})


def check_applies(section: Any, keys_by_kind: Mapping[str, tuple[str, ...]]) -> None:
    """Refuse a key that was given a value and belongs to other kinds than the section's."""
    for key in section.departures():
        kinds = [kind for kind, keys in keys_by_kind.items() if key in keys]
        if kinds and section.kind not in kinds:
            raise wrong(key, f"it applies to kind {' or '.join(kinds)}, not {section.kind}. Remove it, or set kind")


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise PydanticCustomError("number", "Input should be a number")
    return value


def names_a_function(text: str) -> bool:
    file, _, name = text.rpartition(":")
    return (file.endswith(".py") or file.startswith(CALLABLE)) and name.isidentifier()


def _check_function(text: str) -> str:
    if not names_a_function(text):
        raise ValueError("it should name a file and a function or class in it, as in clean.py:tidy")
    return text


Auto = Literal["auto"]
Name = Annotated[str, Field(min_length=1)]
Function = Annotated[str, AfterValidator(_check_function)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_no_boolean)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_no_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_no_boolean)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_no_boolean)]
# One value may stand for a list of one.
Names = Annotated[tuple[Name, ...], BeforeValidator(as_list, json_schema_input_type=Name | list[Name])]
TokenIds = Annotated[tuple[Natural, ...], BeforeValidator(as_list, json_schema_input_type=Natural | list[Natural])]


def unless_auto(setting: int | Literal["auto"], automatic: int) -> int:
    return automatic if setting == "auto" else int(setting)
