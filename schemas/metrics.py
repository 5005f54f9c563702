"""The `metrics` section: scores computed from the finished table."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from rowmill.schemas.fields import Auto, Count, Function, Name, Section, check_applies, wrong
from rowmill.schemas.patterns import Pattern

_MATCHING = ("target", "target_is", "regex", "target_regex", "match", "ignore", "ignore_case")
_KEYS = {
    "accuracy": ("target", "target_is", "first_index", "length_normalize"),
    "f1": (*_MATCHING, "first_index", "length_normalize"),
    "exact_match": _MATCHING,
    "math_match": ("target", "regex", "target_regex", "match"),
    "pass_at_k": (*_MATCHING, "k"),
    "majority_vote": _MATCHING,
    "tool_accuracy": ("target",),
    "wer": ("target", "normalize"),
    "perplexity": ("per",),
    "mean": ("column",),
    "python": ("function",),
}


class Metric(Section):
    """One metric, reported with its standard error and a 95% interval."""

    usual: ClassVar[dict[str, Any]] = {"first_index": 0}

    kind: Literal[
        "accuracy", "f1", "exact_match", "math_match", "pass_at_k", "majority_vote", "tool_accuracy", "perplexity",
        "mean", "python", "wer",
    ]  # fmt: skip
    """What to compute."""
    name: Name | None = None
    """The metric's name. By default its kind, with `k`, `per` or `column`, or its function's name."""
    by: Name | None = None
    """A column; the metric is also given for each of its values."""
    target: Name | None = None
    """The column with the right answer or a list of them, or a path into it such as `answers.text`."""
    target_is: Literal["auto", "text", "index", "letter"] = "auto"
    """How a target names a choice or label. `auto` takes the one way that fits. For `generate`, only `text` applies."""
    first_index: Auto | Literal[0, 1] = "auto"
    """For `choose` and `classify`: the number of the first choice or label. `auto` takes the one that fits."""
    length_normalize: bool = False
    """For `choose`: grade the choice with the highest log-probability per character, as `acc_norm` does."""
    regex: Name | None = None
    """Extracts the answer from the generated text: its first group that took part, else the whole match."""
    target_regex: Name | None = None
    """Extracts the answer from the target. By default `regex` does, where it matches."""
    match: Literal["first", "last"] = "first"
    """Which match of `regex` counts."""
    ignore: Name | None = None
    """A regular expression for what is removed from both answers before they are compared, such as `[,$]`."""
    ignore_case: bool = False
    """Compare answers without regard to letter case."""
    # Only a metric that sets the key stores it.
    normalize: Literal["basic", "english", "none"] = Field("basic", exclude_if=lambda name: name == "basic")
    """`wer`: `basic` ignores case and punctuation. `english` is Whisper's normaliser, which also unifies numbers."""
    k: Count | None = None
    """`pass_at_k`: the number of tries, at most `sampling.n`, which is the default."""
    per: Literal["token", "word", "byte", "row"] = "token"
    """`perplexity`: what the log-probability is averaged over."""
    column: Name | None = None
    """`mean`: a column of numbers or booleans, from the input or the results, or a path such as `out_json.score`."""
    function: Function | None = None
    """`python`: `FILE:NAME` of a function from a row to a number, a bool, None or a dict of those."""

    @property
    def label(self) -> str:
        named = {"perplexity": f"perplexity_per_{self.per}", "mean": f"mean_{self.column}"}
        named["python"] = (self.function or "").rpartition(":")[2]
        default = f"pass_at_{self.k}" if self.k else named.get(self.kind, self.kind)
        return self.name or default + "_norm" * self.length_normalize

    @field_validator("regex", "target_regex", "ignore")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        Pattern(pattern or "")
        return pattern

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        check_applies(self, _KEYS)
        if self.kind == "mean" and not self.column:
            raise wrong("column", "it is required. Name the column to average")
        if self.kind == "python" and not self.function:
            raise wrong("function", "it is required. Name it as in graders.py:grade")
        if self.kind != "accuracy" and "target" in _KEYS[self.kind] and not self.target:
            raise wrong("target", "it is required. Name the column with the right answers")
        return self
