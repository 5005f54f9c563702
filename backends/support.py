"""What a model's config says about it, and whether the packed engine takes it. Loads no weights."""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rowmill.backends.api import ModelFiles
from rowmill.backends.decoder import Activation
from rowmill.backends.window import Window
from rowmill.schemas.errors import JobError, describe

# An allow-list: each entry is tested against transformers, past its window. Everything else is left-padded.
PACKED_FAMILIES = {
    "gpt2": "gpt2",
    "gpt_neox": "gpt_neox",
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "llama",
    "qwen3": "llama",
}
PACKED_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
PACKED_ROTARY_TYPES = ("default", "linear", "llama3", "yarn")
# TransformerWrapper arguments that put more than one matrix between the last states and the logits.
_OTHER_HEADS = ("mixture_of_softmax", "sigsoftmax_logits", "return_only_embed", "looped", "add_continuous_pred_head")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")


@dataclass(frozen=True)
class ModelFacts:
    # transformers' config, or the arguments of an x-transformers model.
    config: Any
    vocabulary: int
    # The most positions in one sequence, if the model has a limit.
    context: int | None
    eos_ids: frozenset[int]
    # Past this length, the rotary frequencies follow the longest row of a batch.
    rotary_threshold: int | None
    # Why the packed engine cannot run it.
    unpackable: str | None
    # A rough count: it only bounds `auto` settings.
    parameters: int
    bos_id: int | None = None
    rotary: bool = False
    # The segments and memory that it was trained with.
    own_window: Window | None = None


def quiet_transformers() -> None:
    """Its warnings and bars would break into our log. What matters in them is checked and reported by name."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


def is_slim(folder: Path) -> bool:
    """Whether it is a mesh-transformer-jax GPT-J checkpoint."""
    return (folder / "shard_0").is_dir()


def read_facts(files: ModelFiles) -> ModelFacts:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig

    quiet_transformers()
    try:
        path = Path(files.weights) / "config.json"
        if is_slim(path.parent) and not path.exists():
            config = AutoConfig.for_model("gptj")  # Its defaults are GPT-J 6B.
        elif {"attn_layers", "num_tokens"} <= (written := json.loads(path.read_bytes())).keys():
            return _x_transformers_facts(written, files)
        else:
            config = AutoConfig.from_pretrained(files.weights, trust_remote_code=files.trust_remote_code)
        has_own = (Path(files.weights) / "generation_config.json").exists()
        own_eos = GenerationConfig.from_pretrained(files.weights).eos_token_id if has_own else None
    except JobError:
        raise
    except Exception as error:
        raise load_error("its config", error) from None
    custom = files.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    masked = any(name.endswith("ForMaskedLM") for name in config.architectures or ())
    if config.is_encoder_decoder or masked or not (custom or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING):
        raise JobError(f"model.uri: this {config.model_type} model is not a causal language model. Choose one that is.")
    text = config.get_text_config()
    eos = getattr(text, "eos_token_id", None) if own_eos is None else own_eos
    context = next((value for key in _CONTEXT_KEYS if (value := getattr(text, key, None)) and value > 0), None)
    rotary = getattr(text, "rope_parameters", None) or {}
    threshold = None
    for part in [rotary, *(part for part in rotary.values() if isinstance(part, dict))]:
        if part.get("rope_type") == "dynamic" and context:
            threshold, context = context, int(context * part["factor"])
        elif part.get("rope_type") == "longrope":
            threshold = part["original_max_position_embeddings"]
        elif part.get("rope_type") in ("yarn", "linear") and context and part.get("factor"):
            trained = part.get("original_max_position_embeddings", context)
            context = max(context, int(trained * part["factor"]))
    return ModelFacts(
        config,
        text.vocab_size,
        context,
        frozenset([eos] if isinstance(eos, int) else eos or ()),
        threshold,
        "it brings its own code" if custom else _why_unpackable(config, rotary),
        _estimate_parameters(text),
        getattr(text, "bos_token_id", None),
        bool(rotary) or config.model_type == "gptj",
    )


def _x_transformers_facts(written: dict[str, Any], files: ModelFiles) -> ModelFacts:
    if find_spec("x_transformers") is None:
        raise JobError("model.uri: it is an x-transformers model. Install rowmill with its `xl` extra.")
    if files.adapter:
        raise JobError("model.adapter: an x-transformers model takes none. Remove the key.")
    if used := [name for name in _OTHER_HEADS if written.get(name)]:
        raise JobError(f"model.uri: x-transformers' {used[0]} is not supported. Use a model without it.")
    bos, eos = written.pop("bos_token_id", None), written.pop("eos_token_id", ())
    width, depth = written["attn_layers"]["dim"], written["attn_layers"]["depth"]
    return ModelFacts(
        written,
        written["num_tokens"],
        context=None,
        eos_ids=frozenset([eos] if isinstance(eos, int) else eos or ()),
        rotary_threshold=None,
        unpackable="it is an x-transformers model",
        parameters=width * (12 * width * depth + 2 * written["num_tokens"]),
        bos_id=bos,
        own_window=Window(written["max_seq_len"], written.get("max_mem_len", 0), 0, "states"),
    )


def _estimate_parameters(config: Any) -> int:
    width, depth = getattr(config, "hidden_size", 0), getattr(config, "num_hidden_layers", 0)
    inner = getattr(config, "intermediate_size", None)
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or 1
    mlp = 3 * (inner if isinstance(inner, int) else 4 * width) * experts
    return width * (depth * (4 * width + mlp) + 2 * config.vocab_size)


def load_error(what: str, error: Exception) -> JobError:
    if "trust_remote_code" in str(error):
        return JobError("model.uri: the model brings its own code. If you trust it, set model.trust_remote_code: true.")
    return JobError(f"model.uri: cannot load {what}: {describe(error)}. Check that the model's files are complete.")


def _why_unpackable(config: Any, rotary: dict[str, Any]) -> str | None:
    if config.model_type not in PACKED_FAMILIES:
        return f"its architecture is {config.model_type}, not one of {', '.join(PACKED_FAMILIES)}"
    activation = config.activation_function if config.model_type == "gpt2" else config.hidden_act
    if activation not in PACKED_ACTIVATIONS:
        return f"its activation is {activation}"
    if rotary and rotary.get("rope_type") not in PACKED_ROTARY_TYPES:
        return f"its rotary scaling is {rotary.get('rope_type')}"
    if getattr(config, "quantization_config", None):
        return "its weights are quantised"
    return None
