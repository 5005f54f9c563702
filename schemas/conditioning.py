"""The `conditioning` section: inputs of a causal model that are not tokens."""

from typing import Self

from pydantic import model_validator

from rowmill.schemas.fields import Name, Natural, Section, wrong


class Conditioning(Section):
    """A vector in place of a token, and a prompt of codes after the text, as ChatTTS takes them."""

    placeholder: Natural | Name | None = None
    """The token, or its id, whose embedding the vector replaces."""
    vector: tuple[float, ...] | Name | None = None
    """For all rows: numbers, or a packed string. It is scaled to length 1."""
    vector_column: Name | None = None
    """A column with each row's vector."""
    codes: tuple[tuple[Natural, ...], ...] | Name | None = None
    """For all rows: a `[codebooks, frames]` matrix, or a packed string."""
    codes_column: Name | None = None
    """A column with each row's codes. A null is no codes."""
    codebooks: Name | None = None
    """A safetensors file with a `[codes, width]` table for each codebook, in the order of their names."""

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        for value, needs in (("vector", "placeholder"), ("codes", "codebooks")):
            given = sum(getattr(self, key) is not None for key in (value, f"{value}_column"))
            if given == 2:
                raise wrong(value, f"give either it or {value}_column")
            if bool(given) != (getattr(self, needs) is not None):
                raise wrong(needs, f"it goes with {value} or {value}_column. Give both, or neither")
        if self.placeholder is None and self.codebooks is None:
            raise wrong("vector", "give a vector or codes, or remove the section")
        return self
