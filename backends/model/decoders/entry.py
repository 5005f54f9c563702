"""What the table says of a model type."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

Changes = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """How a checkpoint stores the modules."""

    # By role; within a layer, relative to it. Roles with one name are parts of one matrix, in this order.
    names: dict[str, str]
    layers: str = "layers"
    # Such a mixer's matrix has all parts of one head together; in a recurrent layer, those of one key head.
    by_head: bool = False
    # The layers' matrices are [inputs, outputs].
    transposed: bool = False
    # Rotary positions turn neighbouring values, and not the two halves of a head.
    interleaved_rotary: bool = False
    # The experts' matrices are [inputs, outputs], and their gates alternate with what they multiply.
    interleaved_experts: bool = False
    # The experts' matrices may be [inputs, outputs] or [outputs, inputs], and only their shapes tell which.
    experts_either_way: bool = False
    # A norm multiplies by one more than its weight.
    offset_norms: bool = False
    # Other spellings within the tensors' names, and ours.
    spellings: dict[str, str] = field(default_factory=dict)

    def but(self, names: dict[str, str | None], **changes: Any) -> "Layout":
        """With these names, and without the roles whose name is None."""
        return replace(self, names={role: name for role, name in (self.names | names).items() if name}, **changes)


@dataclass(frozen=True)
class Entry:
    """What transformers' code for a model type does, beyond what the usual config keys say.

    The functions take the config. A key that none of them reads counts as unknown.
    """

    title: str
    layout: Layout
    # The roles that have a bias.
    biases: Callable[[Any], Iterable[str]] = lambda config: ()
    # These give fields of the `Architecture`, and with a layer's index of its `AttentionShape` and `LayerShape`.
    model: Callable[[Any], Changes] = lambda config: {}
    attention: Callable[[Any, int], Changes] = lambda config, layer: {}
    layer: Callable[[Any, int], Changes] = lambda config, layer: {}
    # Why a model of this type cannot be packed after all.
    unsupported_reason: Callable[[Any], str | None] = lambda config: None
    # The types of rotary scaling that it has beyond the usual ones.
    rotary_types: tuple[str, ...] = ()
    # Whether transformers takes a head's size from `head_dim`, where a config has that key.
    reads_head_dim: bool = True
    # The keys that may differ between layers, through `per_layer_config`.
    per_layer_keys: tuple[str, ...] = ()
    backends: tuple[str, ...] = ("torch", "jax")


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model whose `text_config` is that of a decoder in the table."""

    title: str
    # Whether its vision tower feeds the packed decoder. If not, only its jobs without images are packed.
    images: bool = False
    # The tokens of an image see one another both ways.
    two_way_images: bool = False
    # Some of the tower's layers add embeddings after the first of the decoder's.
    deep_images: bool = False
    # Fields of the `Architecture` in which it departs from its text model.
    model: Changes = field(default_factory=dict)
    # Patterns of the names that its modules once had in transformers, which older adapters keep, and today's names.
    old_names: dict[str, str] = field(default_factory=dict)
