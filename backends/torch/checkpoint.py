"""Loads a transformers model, with its adapter merged in."""

import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from rowmill.backends.api import ModelFiles
from rowmill.backends.support import is_slim, load_error
from rowmill.schemas.errors import JobError, describe
from rowmill.schemas.job import Dtype


def load_model(files: ModelFiles, dtype: Dtype) -> Any:
    if is_slim(Path(files.weights)):
        raise JobError("model.uri: it is a mesh-transformer-jax checkpoint. Set hardware.backend: jax.")
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            files.weights,
            dtype=getattr(torch, dtype),
            trust_remote_code=files.trust_remote_code,
            output_loading_info=True,
        )
    except MemoryError:
        raise
    except Exception as error:
        raise load_error("its weights", error) from None
    if missing := sorted(report["missing_keys"]):
        raise JobError(
            f"model.uri: the checkpoint lacks {len(missing)} weights that generation needs, such as {missing[0]}; "
            "they would be random. Choose a causal language model with its head."
        )
    return (_merge_adapter(model, files.adapter) if files.adapter else model).eval()


def _merge_adapter(model: Any, folder: str) -> Any:
    from peft import PeftConfig, PeftModel

    try:
        kind = PeftConfig.from_pretrained(folder).peft_type
        if kind != "LORA":
            raise ValueError(f"its type is {kind.value}")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # PEFT only warns when weights are missing, and would run the model without them.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            return PeftModel.from_pretrained(model, folder, torch_device="cpu").merge_and_unload()
    except Exception as error:
        raise JobError(
            f"model.adapter: cannot merge it: {describe(error)}. Give a LoRA adapter that was trained on this model."
        ) from None
