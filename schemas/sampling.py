"""The `sampling` section: how each new token is chosen, and when a row ends."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rowmill.schemas.fields import Count, Fraction, Name, Names, Natural, NonNegative, Section, TokenIds, wrong

PerRowSetting = Literal[
    "max_new_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop", "stop_token_ids",
    "ignore_eos", "seed",
]  # fmt: skip


class TemperatureRange(Section):
    """Each result draws its temperature from this range, uniformly, with its own seed."""

    min: NonNegative
    """The lowest temperature."""
    max: NonNegative
    """The highest temperature."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise wrong("min", "it is above max. Swap them")
        return self


class Sampling(Section):
    """How tokens are chosen. A model's own generation_config.json supplies no default here."""

    reserved: ClassVar[dict[str, Any]] = {"json_schema": None, "regex": None, "choices": None}

    max_new_tokens: Count = 256
    """The most tokens to generate for one result."""
    temperature: NonNegative | TemperatureRange = 0.0
    """0 is greedy. `{min: 0.6, max: 1.2}` draws one per result from its seed."""
    top_p: Annotated[Fraction, Field(gt=0)] = 1.0
    """Keep the fewest most likely tokens whose probabilities reach this sum."""
    top_k: Natural = 0
    """Keep this many most likely tokens, and any tied with the last. 0 keeps all."""
    min_p: Fraction = 0.0
    """Keep tokens at least this fraction as likely as the most likely one."""
    repetition_penalty: Annotated[NonNegative, Field(gt=0)] = 1.0
    """Above 1, discourages tokens that are already in the prompt or the output."""
    filter_before_temperature: bool = False
    """Apply top_k, top_p and min_p at temperature 1, and the temperature afterwards."""
    stop: Names = ()
    """Strings that end a result. The text is cut before the earliest one."""
    stop_token_ids: TokenIds = ()
    """Token ids that end a result, beside the model's own end-of-sequence ids."""
    ignore_eos: bool = False
    """Go on past the model's end-of-sequence ids."""
    n: Count = 1
    """Results per input row. Each is an output row."""
    seed: int = 0
    """With the row's identity and the sample's index, this decides every random draw."""
    logprobs: bool = False
    """Add the column `out_token_logprobs`."""
    columns: dict[PerRowSetting, Name] = Field(default_factory=dict)
    """Settings that each row takes from a column, such as `{max_new_tokens: budget}`. A null takes the job's value."""
