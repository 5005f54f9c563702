"""Reads a checkpoint's tensors as NumPy arrays, one at a time and without torch."""

import json
import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from rowmill.schemas.errors import JobError

# Each tensor's name, and what reads it.
Tensors = dict[str, Callable[[], np.ndarray]]

FLOAT_TYPES: dict[str, Any] = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_STORAGES = {"DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"}
_LORA_FEATURES = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias", "layer_replication")


def read_tensors(folder: Path, stem: str = "model") -> Tensors:
    for name, reader in (
        (f"{stem}.safetensors", _safetensors),
        (f"{stem}.bin", _pickled),
        ("pytorch_model.bin", _pickled),
    ):
        if (folder / name).exists():
            return dict(reader(folder / name))
        if (index := folder / f"{name}.index.json").exists():
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return {key: read for shard in shards for key, read in reader(folder / Path(shard).name)}
    raise FileNotFoundError(f"there is no {stem}.safetensors")


def _safetensors(path: Path) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    """The library maps the whole file into memory, where its pages would stay beside our copy of them."""

    def read(entry: dict[str, Any]) -> np.ndarray:
        start = 8 + size + entry["data_offsets"][0]
        return np.fromfile(path, FLOAT_TYPES[entry["dtype"]], math.prod(entry["shape"]), offset=start).reshape(
            entry["shape"]
        )

    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(size, path.stat().st_size)))
    return ((name, partial(read, entry)) for name, entry in header.items() if name != "__metadata__")


def _pickled(path: Path) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    """torch's zip format, in which GPT-J and Dolly are published. It may build tensors and dicts, and nothing else."""

    def read(storage: tuple[Any, ...], offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
        with zipfile.ZipFile(path) as archive:
            values = np.frombuffer(archive.read(f"{root}/data/{storage[2]}"), FLOAT_TYPES[_STORAGES[storage[1]]])
        # Unlike as_strided, the constructor checks that the view lies within the buffer.
        steps = [stride * values.itemsize for stride in strides]
        return np.ndarray(shape, values.dtype, values.view(np.uint8), offset * values.itemsize, steps)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
                return lambda *arguments: partial(read, *arguments[:4])
            if (module, name) == ("collections", "OrderedDict"):
                return OrderedDict
            if module == "torch" and name.endswith("Storage"):
                return name
            raise ValueError(f"{path.name} holds {module}.{name}, which is not a tensor")

        def persistent_load(self, storage: Any) -> Any:
            return storage

    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as file:
            return iter(Unpickler(file).load().items())


def lora_updates(folder: Path) -> Tensors:
    """What a PEFT LoRA adapter adds to each weight, as [outputs, inputs]."""
    config = json.loads((folder / "adapter_config.json").read_bytes())
    tensors = read_tensors(folder, "adapter_model")
    others = [name for name in tensors if not name.endswith((".lora_A.weight", ".lora_B.weight"))]
    lacking = [name for name in _LORA_FEATURES if config.get(name)] + others
    if config["peft_type"] != "LORA" or lacking:
        what = lacking[0] if lacking else config["peft_type"]
        raise JobError(f"model.adapter: the JAX back end merges plain LoRA, not {what}. Use backend torch.")
    scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])

    def update(module: str) -> np.ndarray:
        down, up = (tensors[f"{module}.lora_{side}.weight"]().astype(np.float32) for side in "AB")
        return up @ down * np.float32(scale)

    modules = {name.rpartition(".lora_")[0] for name in tensors}
    return {f"{module.removeprefix('base_model.model.')}.weight": partial(update, module) for module in modules}
