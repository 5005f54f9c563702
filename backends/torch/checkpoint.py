"""Loads a transformers model, with its adapter merged in."""

import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from rowmill.backends.model.facts import is_slim, load_error
from rowmill.backends.model.families import Family, sees_images
from rowmill.backends.model.lora import Lora, adapter_error
from rowmill.backends.types.route import ModelFiles
from rowmill.schemas.errors import JobError, describe
from rowmill.schemas.job import Dtype

_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "classifier": "AutoModelForSequenceClassification",
    "tagger": "AutoModelForTokenClassification",
    "masked": "AutoModelForMaskedLM",
    "image classifier": "AutoModelForImageClassification",
}


def refuse_slim(files: ModelFiles) -> None:
    if is_slim(Path(files.weights)):
        raise JobError(
            "model.uri: it is a mesh-transformer-jax checkpoint, which only JAX runs. Set hardware.backend: jax."
        )


def load_model(files: ModelFiles, dtype: Dtype, task: str, family: Family, images: bool = False) -> Any:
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
        # These share a config with another class, which would give them a second half or a head at random.
        name = saved if saved.endswith(("EncoderModel", "WithTeacher")) else name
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
    if task == "embed" and model.config.is_encoder_decoder:
        model = model.get_encoder()
    return (_merge_adapter(model, files.adapter) if files.adapter else model).eval()


def _merge_adapter(model: Any, folder: str) -> Any:
    from peft import PeftConfig, PeftModel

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
            return PeftModel.from_pretrained(model, folder, torch_device="cpu").merge_and_unload()
    except Exception as error:
        raise adapter_error(describe(error)) from None
