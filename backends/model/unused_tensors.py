"""Refuses a checkpoint with a tensor that the loaded model leaves unused, unless that is known to change nothing."""

import re
from collections.abc import Container, Iterable
from typing import Any

from rowmill.backends.model.tensors import Tensors
from rowmill.schemas.errors import JobError

# Masks, frequencies and positions that old checkpoints store, and FP8 scales for activations and the KV cache. rowmill
# scales activations by token or leaves them unquantised, and never quantises the cache to FP8.
_DERIVED = re.compile(
    r"\.(attn|attention|crossattention)\.(attention\.)?((masked_)?bias|causal_mask)$"
    r"|(^|\.)(inv_freq|embed_positions|position_ids|token_type_ids|(cos|sin)_cached|mask_token|num_batches_tracked)$"
    r"|\.(relative_position_index|_extra_state|(input|activation|[qkv]|kv|prob)_scale|input_scale_ub)$"
    r"|\.(input|[kv]_bmm)_quantizer\._amax$"
)
# Parts that stand beside a model's body: the heads of other tasks, and the towers for other media.
_BESIDE = re.compile(
    r"cls|pooler|(pre_|sop_|distillation_|cls_)?classifier|score|qa_outputs|(\w+_)?(head|predictions)|embed_out|decoder"
    r"|vocab_(transform|layer_norm|projector)|final_logits_bias|mtp(_\w+)?|\w*(vision|visual|audio|projector)\w*|connector"
    r"|image_newline"
)
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


def check_unused(names: Iterable[str], config: Any, loaded_parts: Container[str] = ()) -> None:
    """Raise JobError if one of the unused tensors `names` could matter.

    `loaded_parts` names the loaded model's top-level modules, within which every tensor must be used.
    """
    text = config.get_text_config()
    unknown = sorted(name for name in names if not _is_harmless(name, text, loaded_parts))
    if unknown:
        cause = (
            "it is quantised in a way that rowmill does not read" if "scale" in unknown[0] else "its config is wrong"
        )
        raise JobError(
            f"model.uri: the model has no use for {len(unknown):,} tensors of its checkpoint, such as {unknown[0]}, so "
            f"its results would be wrong. Perhaps {cause}. Use the model's original checkpoint."
        )


def without_empty_biases(tensors: Tensors) -> list[str]:
    """The tensors' names, without all-zero biases. GPTQ's tools save one for each module that has no bias."""
    return [name for name, read in tensors.items() if not name.endswith("_proj.bias") or read().any()]


def _is_harmless(name: str, config: Any, loaded_parts: Container[str]) -> bool:
    if _DERIVED.search(name):
        return True
    if layer := _LAYER.search(name):
        depth, number = getattr(config, "num_hidden_layers", 0), int(layer[1])
        # Layers for multi-token prediction follow the model's own.
        if depth <= number < depth + (getattr(config, "num_nextn_predict_layers", 0) or 0):
            return True
        # A layer that reads an earlier one's keys and values may still store weights for its own.
        if depth - (getattr(config, "num_kv_shared_layers", 0) or 0) <= number < depth:
            return bool(re.search(r"\.self_attn\.[kv]_(proj|norm)\.", name))
    # The body's own name may stand before a part, as in bert.pooler.
    return any(_BESIDE.fullmatch(part) and part not in loaded_parts for part in name.split(".")[:2])
