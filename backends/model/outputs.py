"""How a model's files say that its outputs are read: which tokens end a reply, and what turns logits into scores."""

from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.text import Tokenizer
from rowmill.schemas.errors import JobError

_ACTIVATIONS = ("Identity", "Sigmoid", "Softmax", "Tanh")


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
