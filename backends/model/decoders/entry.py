"""The types of the entries in the table of models."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

Changes = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """How a checkpoint stores the modules."""

    # Module names by role, relative to the layer if within one. Roles that share a name are parts of one fused matrix,
    # in this order.
    names: dict[str, str]
    layers: str = "layers"
    # A fused attention matrix keeps all parts of one head together, and a recurrent one those of one key head.
    by_head: bool = False
    # The layers' matrices are [inputs, outputs].
    transposed: bool = False
    # Rotary embeddings rotate pairs of neighbouring values, and not the two halves of a head.
    interleaved_rotary: bool = False
    # The experts' matrices are [inputs, outputs], and their gates alternate with what they multiply.
    interleaved_experts: bool = False
    # The experts' matrices may be [inputs, outputs] or [outputs, inputs], and only their shapes tell which.
    experts_either_way: bool = False
    # A norm multiplies by one more than its weight.
    offset_norms: bool = False
    # Substrings to replace in the tensors' names, and their replacements.
    spellings: dict[str, str] = field(default_factory=dict)

    def but(self, names: dict[str, str | None], **changes: Any) -> "Layout":
        """A copy with these names and other changes. A role whose name is None is removed."""
        return replace(self, names={role: name for role, name in (self.names | names).items() if name}, **changes)


@dataclass(frozen=True)
class Entry:
    """What transformers' code for a model type does, beyond what the usual config keys say.

    The functions take a `TrackedConfig`. A declared key that none of them reads makes the model run left-padded.
    """

    title: str
    layout: Layout
    # The roles that have a bias.
    biases: Callable[[Any], Iterable[str]] = lambda config: ()
    # These override fields of the `Architecture`, and for a layer's index of its `AttentionShape` and `LayerShape`.
    model: Callable[[Any], Changes] = lambda config: {}
    attention: Callable[[Any, int], Changes] = lambda config, layer: {}
    layer: Callable[[Any, int], Changes] = lambda config, layer: {}
    # Why a model of this type cannot be packed after all.
    unsupported_reason: Callable[[Any], str | None] = lambda config: None
    # The types of rotary scaling that are supported beyond the usual ones.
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
    # Whether the vision tower can feed the packed decoder. If not, only jobs without images are packed.
    images: bool = False
    # The tokens of an image attend to one another both ways.
    two_way_images: bool = False
    # Some of the tower's layers add embeddings after the decoder's first layers (DeepStack).
    deep_images: bool = False
    # Fields of the `Architecture` that differ from those of the text model alone.
    model: Changes = field(default_factory=dict)
    # Patterns of the modules' earlier names in transformers, which older adapters keep, and their replacements.
    old_names: dict[str, str] = field(default_factory=dict)
