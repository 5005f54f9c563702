"""Reads a plain PEFT LoRA adapter as an update to each weight."""

import json
import math
import re
from functools import partial
from pathlib import Path

import numpy as np

from rowmill.backends.model.tensors import Tensors, read_tensors, to_torch
from rowmill.schemas.errors import JobError, describe

_OTHER_FEATURES = (
    "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias", "layer_replication", "target_parameters",
    "trainable_token_indices", "alora_invocation_tokens",
)  # fmt: skip
# With any other initialisation, such as PiSSA's, PEFT also changes the base model's weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


_EMBEDDING = re.compile(
    r"\.(embed_tokens|wte|embed_in|word_embeddings|shared|lm_head|embed_out)"
    r"(\.token_adapter)?(\.base_layer|\.modules_to_save|\.original_module)?\.weight$"
)


def adapter_error(cause: str) -> JobError:
    return JobError(f"model.adapter: cannot merge it: {cause}. Give a LoRA adapter that was trained on this model.")


class Lora:
    """The config and tensors of an adapter's folder."""

    def __init__(self, folder: str) -> None:
        try:
            self._config = json.loads(Path(folder, "adapter_config.json").read_bytes())
            self._tensors = read_tensors(Path(folder), "adapter_model.safetensors", "adapter_model.bin")
        except Exception as error:
            raise adapter_error(describe(error)) from None

    @property
    def other_feature(self) -> str | None:
        """The first feature beyond plain LoRA that the adapter uses, if any. Only PEFT can merge such an adapter."""
        config = self._config
        if config.get("peft_type") != "LORA":
            return str(config.get("peft_type"))
        variants = [key for key in config if key.startswith("use_") and key != "use_rslora"]
        features = [key for key in (*variants, *_OTHER_FEATURES) if config.get(key)]
        if config.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
            features.append(f"init_lora_weights {config['init_lora_weights']}")
        features += [name for name in self._tensors if not name.endswith((".lora_A.weight", ".lora_B.weight"))]
        return features[0] if features else None

    @property
    def vocabulary(self) -> int | None:
        """The rows of the embedding that the adapter brings, if any. Training resizes it when it adds tokens."""
        name = next(filter(_EMBEDDING.search, self._tensors), None)
        return len(self._tensors[name]()) if name else None

    def targets(self, module: str) -> bool:
        """Whether the adapter's config plainly says that it updates this module."""
        names = self._config.get("target_modules")
        if not isinstance(names, list) or any(map(self._config.get, ("layers_to_transform", "exclude_modules"))):
            return False
        return any(f".{module}".endswith(f".{name}") for name in names)

    def updates(self) -> Tensors:
        """What to add to each weight, by the weight's name, as [outputs, inputs] in float32."""
        modules = {name.rpartition(".lora_")[0] for name in self._tensors}
        return {f"{name.removeprefix('base_model.model.')}.weight": partial(self._update, name) for name in modules}

    def _update(self, module: str) -> np.ndarray:
        config = self._config
        try:
            scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
            # torch's product, which has the bits of PEFT's own merge.
            down, up = (to_torch(self._tensors[f"{module}.lora_{side}.weight"]()).float() for side in "AB")
            if len(down) != config["r"]:
                raise ValueError(f"{module} has the rank {len(down)}, and by its config {config['r']}")
            return (up @ down * scale).numpy()
        except (KeyError, RuntimeError, ValueError) as error:
            raise adapter_error(describe(error)) from None
