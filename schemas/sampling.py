"""The `sampling` section: how each new token is chosen, and when a row ends."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rowmill.schemas.fields import Auto, Count, Fraction, Name, Names, Natural, NonNegative, Section, TokenIds, wrong

PerRowSetting = Literal[
    "max_new_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop", "stop_token_ids",
    "ignore_eos", "seed", "regex", "choices", "presence_penalty", "frequency_penalty", "tool_choice",
]  # fmt: skip
CONSTRAINTS = ("json_schema", "regex", "choices")
# Settings that could end a constrained result before it is complete, or prolong it.
_EARLY_ENDS = ("stop", "stop_token_ids", "ignore_eos")
MAX_ALTERNATIVES = 256
# What `max_new_tokens: auto` gives a plain continuation, and at most a chat's reply, without and with a thought.
PLAIN_TOKENS, CHAT_TOKENS, THINKING_TOKENS = 256, 4096, 32_768
# A job that sets none of these takes all of them from a model that thinks.
MODEL_SETTINGS = ("temperature", "top_p", "top_k")
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Reasoning(Section):
    """The markers around a model's reasoning (its thought), and the limit on its length."""

    budget: Natural | None = None
    """After this many tokens of thought, the closing marker is forced."""
    start: str | None = None
    """The text that opens a thought. By default the model's own. Empty: every result begins with one."""
    end: Name | None = None
    """The text that closes a thought."""

    @model_validator(mode="after")
    def _check_markers(self) -> Self:
        if (self.start is None) != (self.end is None):
            raise wrong("end" if self.end is None else "start", "give both markers, or neither")
        if self.end and not self.end.strip():
            raise wrong("end", "it is only white space. Give a marker such as </think>")
        return self


class TemperatureRange(Section):
    """A range from which each result draws its temperature, uniformly and with its own seed."""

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
    """How tokens are chosen."""

    usual: ClassVar[dict[str, Any]] = {
        "max_new_tokens": PLAIN_TOKENS, "temperature": 0.0, "top_p": 1.0, "top_k": 0, "reasoning": False,
    }  # fmt: skip

    max_new_tokens: Auto | Count = "auto"
    """The token limit of a result. `auto`: 256 after plain text; in a chat up to 4,096, or 32,768 with a thought."""
    temperature: Auto | NonNegative | TemperatureRange = "auto"
    """0 is greedy, and `{min: 0.6, max: 1.2}` draws one per result. `auto` is 0, or a thinking model's own."""
    top_p: Auto | Annotated[Fraction, Field(gt=0)] = "auto"
    """Keep the fewest most likely tokens whose probabilities reach this sum. `auto` is 1, or a thinking model's own."""
    top_k: Auto | Natural = "auto"
    """Keep this many most likely tokens, and any tied with the last. `auto` is 0, for all, or a thinking model's."""
    min_p: Fraction = 0.0
    """Keep tokens at least this fraction as likely as the most likely one."""
    repetition_penalty: Annotated[NonNegative, Field(gt=0)] = 1.0
    """Above 1, discourages tokens that are already in the prompt or the output."""
    presence_penalty: Penalty = 0.0
    """From -2 to 2: taken off the logit of each token that has been generated."""
    frequency_penalty: Penalty = 0.0
    """From -2 to 2: taken off a token's logit for each time that it has been generated."""
    logit_bias: dict[Natural, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    """By token id, a number from -100 to 100 that is added to its logit."""
    filter_before_temperature: bool = False
    """Apply top_k, top_p and min_p at temperature 1, and the temperature afterwards."""
    stop: Names = ()
    """Strings that end a result. The text is cut before the earliest one."""
    stop_token_ids: TokenIds = ()
    """Token ids that end a result, beside the model's own end-of-sequence ids."""
    ignore_eos: bool = False
    """Go on past the model's end-of-sequence ids."""
    n: Annotated[Count, Field(le=65_536)] = 1
    """Results per input row, at most 65,536. Each is an output row."""
    seed: int = 0
    """The seed, which decides every random draw together with the row's identity and the sample's index."""
    logprobs: bool = False
    """Add the column `out_token_logprobs`."""
    top_logprobs: Annotated[Natural, Field(le=MAX_ALTERNATIVES)] = 0
    """Add `out_top_token_ids` and `out_top_logprobs`: this many of the likeliest tokens at each step, up to 256."""
    reasoning: Auto | bool | Reasoning = "auto"
    """Put a thought into `out_reasoning`, and only the answer into `out_text`. `auto`: wherever the model thinks."""
    tool_choice: Name = "auto"
    """`none` offers no tools. `required`, or a tool's name, enforces a call that follows the tool's schema."""
    columns: dict[PerRowSetting, Name] = Field(default_factory=dict)
    """Settings that each row takes from a column, such as `{max_new_tokens: budget}`. A null takes the job's value."""
    json_schema: dict[str, Any] | Name | None = None
    """A JSON Schema, or the path of one, that each result follows. Adds the typed column `out_json`."""
    regex: Name | None = None
    """A regular expression that each result matches as a whole."""
    choices: Names = ()
    """A list of texts; each result is exactly one of them."""

    @model_validator(mode="after")
    def _check_constraints(self) -> Self:
        keys = [key for key in (*CONSTRAINTS, *_EARLY_ENDS) if self._is_set(key)]
        if len(keys) > 1 and keys[0] in CONSTRAINTS:
            raise wrong(keys[1], f"{keys[0]} already decides the text and where it ends. Keep one of them")
        if keys and self.requires_call:
            raise wrong(keys[0], "tool_choice already decides the text and where it ends. Keep one of them")
        return self

    @property
    def requires_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def is_left_to_model(self) -> bool:
        """Whether none of temperature, top_p and top_k is set, for the job or from a column."""
        return all(getattr(self, key) == "auto" and key not in self.columns for key in MODEL_SETTINGS)

    @property
    def is_greedy(self) -> bool:
        """Whether no row samples. Ask only once the model's own settings have been filled in."""
        return self.temperature in ("auto", 0) and "temperature" not in self.columns

    def reserved_tokens(self, context: int | None, is_chat: bool) -> int:
        """The positions that a prompt must leave for new tokens."""
        is_tight = is_chat and self.max_new_tokens == "auto" and not self.ignore_eos and (context or 0) <= PLAIN_TOKENS
        return context // 2 if context and is_tight else self.value_of("max_new_tokens")

    def value_of(self, key: str) -> Any:
        """A setting, with its usual value in place of `auto`."""
        value = getattr(self, key)
        return self.usual[key] if key in self.usual and value == "auto" else value

    def _is_set(self, key: str) -> bool:
        return getattr(self, key) not in (None, (), False) or key in self.columns
