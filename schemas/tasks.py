"""The `task` section: what is computed for each row."""

from typing import Literal, Self

from pydantic import model_validator

from rowmill.schemas.fields import Name, Names, Section, check_applies, wrong

_KEYS = {
    "generate": (),
    "score": ("continuation",),
    "choose": ("choices", "choices_column", "delimiter", "length_normalize"),
}


class TaskSettings(Section):
    """What is computed for each row."""

    kind: Literal["generate", "score", "choose"] = "generate"
    """`generate` continues the prompt, `score` gives a text's log-probability, `choose` picks the likeliest choice."""
    continuation: Name | None = None
    """`score`: a template for the text that is scored after the prompt. Without it the whole prompt is scored."""
    choices: Names = ()
    """`choose`: a template for each choice."""
    choices_column: Name | None = None
    """`choose`: a column that holds each row's list of choices."""
    delimiter: str = " "
    """`choose`: what stands between the prompt and a choice."""
    length_normalize: bool = False
    """`choose`: compare log-probabilities per character of the choice, as lm-evaluation-harness's `acc_norm` does."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        check_applies(self, _KEYS)
        if self.kind == "choose" and bool(self.choices) == bool(self.choices_column):
            raise wrong("choices", "give either it or task.choices_column")
        return self
