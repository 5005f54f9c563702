"""The `metrics` section: figures computed from the finished table."""

from typing import Literal, Self

from pydantic import field_validator, model_validator

from rowmill.schemas.fields import Count, Name, Section, check_applies, wrong
from rowmill.schemas.patterns import Pattern

_MATCHING = ("target", "regex", "target_regex", "match", "ignore", "ignore_case")
_KEYS = {
    "accuracy": ("target", "first_index"),
    "exact_match": _MATCHING,
    "pass_at_k": (*_MATCHING, "k"),
    "majority_vote": _MATCHING,
    "tool_accuracy": ("target",),
    "perplexity": ("per",),
    "mean": ("column",),
}


class Metric(Section):
    """One figure, with its standard error."""

    kind: Literal["accuracy", "exact_match", "pass_at_k", "majority_vote", "tool_accuracy", "perplexity", "mean"]
    """What to compute."""
    name: Name | None = None
    """What to call it. By default its kind, with `k`, `per` or `column`."""
    by: Name | None = None
    """A column; the metric is also given for each of its values."""
    target: Name | None = None
    """The column with the right answer, or a list of right answers. An integer is a choice's index."""
    first_index: Literal[0, 1] = 0
    """`accuracy` of `choose` and `classify`: the number that stands for the first choice or label."""
    regex: Name | None = None
    """Extracts the answer from the generated text: its first group that took part, else the whole match."""
    target_regex: Name | None = None
    """Extracts the answer from the target. By default `regex` does, where it matches."""
    match: Literal["first", "last"] = "first"
    """Which match counts."""
    ignore: Name | None = None
    """A regular expression for what is removed from both answers before they are compared, such as `[,$]`."""
    ignore_case: bool = False
    """Compare answers without regard to letter case."""
    k: Count | None = None
    """`pass_at_k`: how many tries, at most `sampling.n`, which is the default."""
    per: Literal["token", "word", "byte", "row"] = "token"
    """`perplexity`: what the log-probability is averaged over."""
    column: Name | None = None
    """`mean`: a column of numbers or booleans, from the input or the results."""

    @property
    def label(self) -> str:
        named = {"perplexity": f"perplexity_per_{self.per}", "mean": f"mean_{self.column}"}
        return self.name or (f"pass_at_{self.k}" if self.k else named.get(self.kind, self.kind))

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
        if self.kind != "accuracy" and "target" in _KEYS[self.kind] and not self.target:
            raise wrong("target", "it is required. Name the column with the right answers")
        return self
