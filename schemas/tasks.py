"""The `task` section: what is computed for each row."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rowmill.schemas.fields import Auto, Count, Name, Names, Section, check_applies, wrong

_KEYS = {
    "generate": ("image_roots",),
    "score": ("continuation", "continuation_tokens_column", "image_roots"),
    "choose": ("choices", "choices_column", "delimiter", "length_normalize", "image_roots"),
    "classify": ("top_n", "pair_column", "image_column", "image_roots"),
    "tag": ("aggregation",),
    "fill_mask": ("top_n",),
    "embed": ("pooling", "normalize", "dimensions", "image_column", "image_roots"),
    "transcribe": ("audio_column", "audio_roots", "language"),
}


class TaskSettings(Section):
    """What is computed for each row."""

    usual: ClassVar[dict[str, Any]] = {"delimiter": " "}

    kind: Literal["generate", "score", "choose", "classify", "tag", "fill_mask", "embed", "transcribe"] = "generate"
    """What to compute. It must fit the model's family. For recordings, the default is `transcribe`."""
    continuation: Name | None = None
    """`score`: a template for the text that is scored after the prompt. Without it the whole prompt is scored."""
    continuation_tokens_column: Name | None = None
    """`score`: a column of token ids to score after the prompt, such as another job's `out_token_ids`."""
    choices: Names = ()
    """`choose`: a template for each choice."""
    choices_column: Name | None = None
    """`choose`: a column that holds each row's list of choices."""
    delimiter: str = "auto"
    """`choose`: the text between the prompt and a choice. `auto`: nothing at a chat turn's start, else a space."""
    length_normalize: bool = False
    """`choose`: compare log-probabilities per character of the choice, as lm-evaluation-harness's `acc_norm` does."""
    top_n: Count = 5
    """`classify`, `fill_mask`: how many of the likeliest labels or words to list."""
    pair_column: Name | None = None
    """`classify`: a column with each prompt's second text, such as a hypothesis."""
    image_column: Name | None = None
    """`classify`, `embed`: a column of image URIs, bytes or `{bytes, path}`. A folder of images needs none."""
    image_roots: Names = ()
    """Folders that an image's URI may point into, besides the input's folder."""
    aggregation: Literal["first", "simple"] = "first"
    """`tag`: `first` gives a whole word the label of its first token; with `simple` each token has its own."""
    pooling: Literal["auto", "mean", "cls", "last", "max"] = "auto"
    """`embed`: how hidden states are pooled. `auto` is the model's own, else `mean`, or `last` for a decoder."""
    normalize: Auto | bool = "auto"
    """`embed`: scale to length 1. `auto` is what the model's sentence-transformers config says, else no."""
    dimensions: Count | None = None
    """`embed`: cut each embedding to this length, before it is normalised. By default the model's own setting."""
    # Only a job that sets these stores them.
    audio_column: Name | None = Field(None, exclude_if=lambda column: column is None)
    """`transcribe`: a column of URIs, bytes, `{bytes, path}` or samples. By default `audio`, or the only column."""
    audio_roots: Names = Field((), exclude_if=lambda roots: not roots)
    """Folders that a recording's URI may point into, besides the input's folder."""
    language: Name = Field("auto", exclude_if=lambda language: language == "auto")
    """`transcribe`: the code of the spoken language, such as `en`. `auto` detects it for each recording."""

    @property
    def roots_key(self) -> str:
        """The key of the folders that this task's URIs may point into."""
        return "audio_roots" if self.kind == "transcribe" else "image_roots"

    @model_validator(mode="before")
    @classmethod
    def _default_kind(cls, values: Any) -> Any:
        is_for_audio = isinstance(values, dict) and not values.keys().isdisjoint(_KEYS["transcribe"])
        return {"kind": "transcribe"} | values if is_for_audio else values

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        check_applies(self, _KEYS)
        if self.continuation and self.continuation_tokens_column:
            raise wrong("continuation_tokens_column", "task.continuation already says what is scored. Keep one")
        if self.kind == "choose" and bool(self.choices) == bool(self.choices_column):
            raise wrong("choices", "give either it or task.choices_column")
        return self
