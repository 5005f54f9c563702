"""Finds a model's traits: what its files say beside its config, where that changes a job's results.

The files' digests already cover all of it, but earlier releases read the same files without applying it. So each trait
is an entry of the fingerprint, for just the jobs that have it.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rowmill.backends.model.decoders.quantized import read_quantization
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.sources import has_tokenizer
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.execution import ModelFiles
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job

_ACTIVATIONS = ("Identity", "Sigmoid", "Softmax", "Tanh")
# A trait of every job in int8. Rows without it were quantised by the first release, with no Hadamard transform.
INT8_METHOD = "int8 method"


def end_tokens(facts: ModelFacts, tokenizer: Tokenizer | None) -> frozenset[int]:
    """The ids that end a generation: the config's, and the tokenizer's EOS, which many fine-tunes name only there."""
    eos = tokenizer.eos_id if tokenizer else None
    return facts.eos_ids | {eos} if eos is not None and eos < facts.vocabulary else facts.eos_ids


def activation_of(facts: ModelFacts) -> str:
    """The name of the activation that turns a classifier's logits into scores."""
    if facts.activation not in (None, *_ACTIVATIONS):
        raise JobError(
            f"model.uri: its saved activation {facts.activation} is none of {', '.join(_ACTIVATIONS)}. "
            "Save it with torch.nn.Identity, and apply that activation to the scores yourself."
        )
    if facts.activation or facts.problem_type == "regression":
        return facts.activation or "Identity"
    return "Sigmoid" if facts.problem_type == "multi_label_classification" or len(facts.labels) == 1 else "Softmax"


def traits_of(job: Job, facts: ModelFacts, files: ModelFiles, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The fingerprint's entries for the traits that matter to this job, by name."""
    traits: dict[str, Any] = {}
    kind, ends = job.task.kind, end_tokens(facts, tokenizer)
    may_end = not job.sampling.ignore_eos or "ignore_eos" in job.sampling.columns or job.input.format == "openai_batch"
    if kind == "generate" and may_end and facts.eos_ids and (ends != facts.eos_ids or facts.has_wrapper_eos):
        traits["end tokens"] = sorted(ends)
    if not isinstance(facts.config, dict | None) and read_quantization(facts.config).method == "modelopt":
        traits["scales of the weights"] = "modelopt"
    if job.model.quantize == "int8":
        traits[INT8_METHOD] = "Hadamard"
    if kind == "embed" and facts.sentence and facts.sentence.dimensions:
        traits["embedding size"] = facts.sentence.dimensions
    if kind == "classify" and activation_of(facts) != activation_of(replace(facts, activation=None)):
        traits["activation"] = facts.activation
    if tokenizer and files.tokenizer == files.adapter and not job.model.tokenizer:
        # Training often saves an unchanged copy.
        base = Tokenizer(replace(files, tokenizer=files.weights)) if has_tokenizer(Path(files.weights)) else None
        if base is None or _behaviour(base) != _behaviour(tokenizer):
            traits["adapter's tokenizer"] = _behaviour(tokenizer)
    return traits


def _behaviour(tokenizer: Tokenizer) -> str:
    """A digest of everything that decides how the tokenizer encodes."""
    inner = tokenizer.inner
    rules = tokenizer.to_json() if tokenizer.is_compiled else (type(inner).__name__, inner.get_vocab())
    named = {name: token for name, token in inner.special_tokens_map.items() if name != "pad_token"}
    return digest(rules, inner.chat_template, named, tokenizer.longest, tokenizer.frame([]))
