"""Presents a GGUF file as a model: a cached folder with a config and a tokenizer, and tensors by transformers' names.

transformers builds the tokenizer. The config is read here, since transformers ignores keys that it does not know.
"""

import json
import re
import tempfile
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from rowmill.backends.filesystems import cache_folder
from rowmill.backends.model.decoders.rotary import rotary_of
from rowmill.backends.model.facts import quiet_transformers
from rowmill.backends.model.tensors import Tensors
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, describe

LINK = "model.gguf"
# By llama.cpp's name, which is transformers' too: transformers' class, and whether llama.cpp interleaves the halves
# of each query and key head.
_ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", True),
    "granite": ("GraniteForCausalLM", True),
    "qwen2": ("Qwen2ForCausalLM", False),
    "qwen3": ("Qwen3ForCausalLM", False),
}
_CONFIG_KEYS = {
    "context_length": "max_position_embeddings", "embedding_length": "hidden_size", "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size", "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads", "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps", "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier", "logit_scale": "logits_scaling",
}  # fmt: skip
_ROTARY_KEYS = {
    "rope.freq_base": "rope_theta", "rope.scaling.type": "rope_type", "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}  # fmt: skip
_MODULES = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head",
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}  # fmt: skip
_TENSOR = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
# Llama 3's scaling is stored as a divisor for each rotary frequency. All its releases have these settings.
_DIVISORS = "rope_freqs.weight"
_LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# The pre-tokenizers that transformers reproduces. With any other, a job needs `model.tokenizer`.
_SPLITS = ("gpt-2", "llama-bpe", "llama3", "qwen2", "deepseek-r1-qwen", "tekken", "dbrx", "smollm")
_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>")
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k"}


def as_folder(file: Path, content: str) -> Path:
    """The cached model folder for a GGUF file whose digest is `content`. It links to the file for its tensors."""
    if find_spec("gguf") is None:
        raise JobError("model.uri: it is a GGUF file. Install rowmill with its `gguf` extra, or: pip install gguf")
    file = file.absolute()
    folder = cache_folder() / "gguf" / digest(content, str(file), *map(version, ("rowmill", "transformers")))
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (draft := Path(scratch, "model")).mkdir()
        (draft / LINK).symlink_to(file)
        try:
            _write_config_and_tokenizer(draft)
        except JobError:
            raise
        except Exception as error:
            raise JobError(
                f"model.uri: cannot read the GGUF file: {describe(error)}. Check that it is complete."
            ) from None
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # Otherwise another job was first.
                raise
    return folder


def _unsupported(what: str) -> JobError:
    return JobError(f"model.uri: rowmill reads no GGUF file with {what}. Use the model's safetensors checkpoint.")


def _write_config_and_tokenizer(folder: Path) -> None:
    from gguf import GGUFReader

    reader = GGUFReader(folder / LINK)
    metadata = {key: field.contents() for key, field in reader.fields.items()}
    if metadata.get("split.count", 1) > 1:
        raise JobError(
            "model.uri: it is one part of a split GGUF file. Join the parts with `llama-gguf-split --merge`."
        )
    config = _config_of(metadata, {tensor.name: tensor for tensor in reader.tensors})
    (folder / "config.json").write_text(json.dumps(config))
    sampling = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    if sampling := {name: round(value, 6) for name, value in sampling.items() if value is not None}:
        (folder / "generation_config.json").write_text(json.dumps(sampling | {"do_sample": True}))
    if metadata.get("tokenizer.ggml.model") == "llama" or metadata.get("tokenizer.ggml.pre") in _SPLITS:
        _save_tokenizer(folder, splits_digits=metadata.get("tokenizer.ggml.pre") == "smollm")


def _config_of(metadata: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    kind = metadata["general.architecture"]
    if kind not in _ARCHITECTURES:
        raise _unsupported(f"the architecture {kind!r:.40}, only {', '.join(_ARCHITECTURES)}")
    remaining = {key.removeprefix(f"{kind}."): value for key, value in metadata.items() if key.startswith(f"{kind}.")}
    config = {ours: remaining.pop(theirs) for theirs, ours in _CONFIG_KEYS.items() if theirs in remaining}
    rotary = {"rope_theta": 10_000.0} | {
        ours: remaining.pop(theirs) for theirs, ours in _ROTARY_KEYS.items() if theirs in remaining
    }
    if rotary.get("rope_type", "none") == "none":
        rotary = {"rope_type": "default", "rope_theta": rotary["rope_theta"]}
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    size = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    vocabulary = int(tensors["token_embd.weight"].shape[1])
    # Other keys are accepted only with these values.
    implied = {
        "attention.value_length": size, "rope.dimension_count": size, "vocab_size": vocabulary, "expert_count": 0,
        "expert_used_count": 0, "rope.scaling.finetuned": True, "attention.causal": True,
    }  # fmt: skip
    if unknown := [key for key, value in remaining.items() if implied.get(key) != value]:
        raise _unsupported(f"{kind}.{unknown[0]} = {remaining[unknown[0]]!r:.40}")
    ends = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    ends += [index for index, token in enumerate(metadata.get("tokenizer.ggml.tokens", ())) if token in _END_TOKENS]
    config |= {
        "model_type": kind, "architectures": [_ARCHITECTURES[kind][0]], "vocab_size": vocabulary,
        "rope_parameters": rotary, "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors, "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": sorted({end for end in ends if end is not None}) or None, "dtype": "bfloat16",
        "transformers_weights": LINK, "quantization_config": {"quant_method": "gguf"},
    }  # fmt: skip
    return (
        config | {"rope_parameters": _llama3_scaling(config, tensors[_DIVISORS].data)}
        if _DIVISORS in tensors
        else config
    )


def _llama3_scaling(config: dict[str, Any], divisors: np.ndarray) -> dict[str, Any]:
    from transformers import AutoConfig

    scaling = config["rope_parameters"] | _LLAMA3 | {"factor": round(float(divisors.max()), 3)}
    plain, scaled = (
        rotary_of(AutoConfig.for_model(**settings), config["head_dim"], None).frequencies
        for settings in (config, config | {"rope_parameters": scaling})
    )
    if not np.allclose(plain / scaled, divisors, rtol=1e-4):
        raise _unsupported(f"other {_DIVISORS} than Llama 3's")
    return scaling


def _save_tokenizer(folder: Path, splits_digits: bool) -> None:
    from tokenizers import pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    quiet_transformers()
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, gguf_file=LINK)
    if splits_digits:
        inner = tokenizer.backend_tokenizer
        inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), inner.pre_tokenizer])
    tokenizer.save_pretrained(folder)


def read_gguf(file: Path, config: Any) -> Tensors:
    """The file's tensors by transformers' names. An unknown tensor keeps its name, and is later refused as unused."""
    from gguf import GGUFReader

    tensors: Tensors = {}
    interleaves = _ARCHITECTURES[config.model_type][1]
    for tensor in GGUFReader(file).tensors:
        name, parts = tensor.name, _TENSOR.fullmatch(tensor.name)
        if parts and parts[2] in _MODULES:
            name = f"{f'model.layers.{parts[1]}.' if parts[1] else ''}{_MODULES[parts[2]]}.{parts[3]}"
        head_size = config.head_dim if interleaves and parts and parts[2] in ("attn_q", "attn_k") else None
        # Read by offset: the reader's mapped pages would stay in memory beside our copy.
        location = tensor.data_offset, tensor.data.dtype, tensor.data.shape
        tensors[name] = partial(_read_tensor, file, *location, tensor.tensor_type, head_size)
    tensors.pop(_DIVISORS, None)
    return tensors


def _read_tensor(
    file: Path, offset: int, dtype: np.dtype, shape: tuple[int, ...], kind: Any, head_size: int | None
) -> np.ndarray:
    from gguf import dequantize

    values = dequantize(np.fromfile(file, dtype, int(np.prod(shape)), offset=offset).reshape(shape), kind)
    if head_size is None:
        return values
    return values.reshape(-1, head_size // 2, 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
