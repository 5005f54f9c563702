"""Loads a transformers model, with its adapter merged in."""

import re
import warnings
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from rowmill.backends.model.decoders.architectures import entry_of, unsupported_reason
from rowmill.backends.model.decoders.quantized import read_quantization, scaled, widened
from rowmill.backends.model.decoders.table import WRAPPERS
from rowmill.backends.model.decoders.weights import Checkpoint, stored_tensors
from rowmill.backends.model.facts import is_slim, load_error
from rowmill.backends.model.families import Family, sees_images
from rowmill.backends.model.lora import Lora, adapter_error
from rowmill.backends.model.tensors import Tensors, to_torch
from rowmill.backends.model.unused_tensors import check_unused, without_empty_biases
from rowmill.backends.types.execution import ModelFiles
from rowmill.schemas.errors import JobError, describe
from rowmill.schemas.job import Dtype

_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "classifier": "AutoModelForSequenceClassification",
    "tagger": "AutoModelForTokenClassification",
    "masked": "AutoModelForMaskedLM",
    "image classifier": "AutoModelForImageClassification",
    "speech": "AutoModelForSpeechSeq2Seq",
}
_FUSED_EXPERTS = re.compile(r"layers\.(\d+)\.mlp\.experts\.(gate_up_proj|down_proj)$")
_EXPERT_SCALES = re.compile(r"\.mlp\.experts\.(gate_up_proj|down_proj)_scale(_inv)?$")
_EXPERT_ROLES = {"gate_up_proj": "experts_in", "down_proj": "experts_out"}


def refuse_slim(files: ModelFiles) -> None:
    if is_slim(Path(files.weights)):
        raise JobError(
            "model.uri: it is a mesh-transformer-jax checkpoint, which only JAX runs. Set hardware.backend: jax."
        )


def load_model(files: ModelFiles, dtype: Dtype, task: str, family: Family, images: bool = False) -> Any:
    """The transformers model with the head that the task needs, on the host.

    Raises JobError if a weight would be random, or a stored tensor that matters would be left unused.
    """
    refuse_slim(files)
    options = {
        "dtype": getattr(torch, dtype),
        "trust_remote_code": files.trust_remote_code,
        "output_loading_info": True,
    }
    try:
        config = transformers.AutoConfig.from_pretrained(files.weights, trust_remote_code=files.trust_remote_code)
        name = "AutoModel" if task == "embed" and family != "image classifier" else _AUTO_CLASSES[family]
        if (
            name == _AUTO_CLASSES["causal"]
            and sees_images(config)
            and (images or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
        ):
            name = "AutoModelForImageTextToText"
        saved = (config.architectures or [""])[0]
        # These classes share a config with another, which would add a random decoder or head.
        name = saved if saved.endswith(("EncoderModel", "WithTeacher")) else name
        if read_quantization(config).layout:
            model, report = _load_widened(getattr(transformers, name), files, config, options["dtype"])
        else:
            model, report = getattr(transformers, name).from_pretrained(files.weights, **options)
    except MemoryError:
        raise
    except Exception as error:
        raise load_error("its weights", error) from None
    missing = sorted(report["missing_keys"])
    if task == "embed" and any(key.startswith("pooler.") for key in missing):
        model.pooler, missing = None, [key for key in missing if not key.startswith("pooler.")]
    if missing:
        raise JobError(
            f"model.uri: the checkpoint lacks {len(missing)} weights that {task} needs, such as {missing[0]}; "
            "they would be random. Choose a model that was saved with its head, or task.kind embed."
        )
    unused = set(report["unexpected_keys"])
    if getattr(model, "hf_quantizer", None) is None and any(name.endswith(".weight_scale") for name in unused):
        unused -= _apply_scales(model, stored_tensors(files.weights, config))
    parts = {name for module in (model, model.base_model) for name, _ in module.named_children()}
    check_unused((name for name in unused if not _EXPERT_SCALES.search(name) or not _rereads(config)), config, parts)
    if _rereads(config):
        _reread_experts(model, Checkpoint.open(files.weights, config, dtype, None), config)
    if task == "embed" and model.config.is_encoder_decoder:
        model = model.get_encoder()
    return (_merge_adapter(model, files.adapter) if files.adapter else model).eval()


def _load_widened(auto_class: Any, files: ModelFiles, config: Any, dtype: Any) -> tuple[Any, dict[str, Any]]:
    """Load GGUF or low-bit weights, dequantised as for the packed engine. Returns the model and its loading info."""
    tensors, plain = stored_tensors(files.weights, config), deepcopy(config)
    for part in (plain, plain.get_text_config()):
        vars(part).pop("quantization_config", None)
        vars(part).pop("transformers_weights", None)
    with torch.device("meta"):
        model_class = type(auto_class.from_config(plain, trust_remote_code=files.trust_remote_code))
    state = {name: to_torch(read()).to(dtype) for name, read in tensors.items()}
    model, report = model_class.from_pretrained(
        None, config=plain, state_dict=state, dtype=dtype, output_loading_info=True
    )
    unused = {name: tensors.get(name, partial(np.ones, 1)) for name in report["unexpected_keys"]}
    return model, report | {"unexpected_keys": without_empty_biases(unused)}


@torch.no_grad()
def _apply_scales(model: Any, stored: Tensors) -> set[str]:
    """Reload the FP8 weights that transformers has widened without their scales. Returns the scales' names."""
    applied = set()
    for name, weight in model.named_parameters():
        spellings = name, f"{model.base_model_prefix}.{name}"
        key = next((spelling for spelling in spellings if f"{spelling}_scale" in stored), None)
        if key and (values := stored[key]()).dtype.name.startswith("float8") and values.shape == weight.shape:
            module = scaled(values, stored[f"{key}_scale"](), None)
            weight.copy_(to_torch(widened(module, np.dtype(np.float32)).weight))
            applied |= {f"{name}_scale", f"{key}_scale"}
    return applied


def _rereads(config: Any) -> bool:
    entry = entry_of(config)
    return bool(entry and entry.layout.experts_either_way and not unsupported_reason(config, "torch"))


@torch.no_grad()
def _reread_experts(model: Any, checkpoint: Checkpoint, config: Any) -> None:
    """Replaces the experts' tensors that transformers misreads where they are stored as [experts, inputs, outputs].

    transformers transposes a tensor only if its shape is wrong, which a square one's never is. And where it widens
    them from FP8, it leaves out their scales.
    """
    is_quantized = bool(read_quantization(config).method)
    for name, weight in model.named_parameters():
        match, is_wide = _FUSED_EXPERTS.search(name), weight.element_size() > 1
        if match and is_wide and (is_quantized or weight.shape[1] == weight.shape[2]):
            weight.copy_(to_torch(checkpoint.module(_EXPERT_ROLES[match[2]], int(match[1])).weight))


def _merge_adapter(model: Any, folder: str) -> Any:
    from peft import PeftConfig, PeftModel

    wrapper = WRAPPERS.get(model.config.model_type)
    # Without its head, a model has its modules under other names.
    names = wrapper.old_names if wrapper and wrapper.old_names and model.base_model is not model else None
    try:
        kind = PeftConfig.from_pretrained(folder).peft_type
        if kind != "LORA":
            raise ValueError(f"its type is {kind.value}")
        if (rows := Lora(folder).vocabulary) and rows != model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(rows, mean_resizing=False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # PEFT only warns when weights are missing, and would run the model without them.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            return PeftModel.from_pretrained(model, folder, torch_device="cpu", key_mapping=names).merge_and_unload()
    except Exception as error:
        raise adapter_error(describe(error)) from None
