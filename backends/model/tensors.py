"""Reads a checkpoint's tensors as NumPy arrays, one at a time."""

import json
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

# Each tensor's name, and what reads it.
Tensors = dict[str, Callable[[], np.ndarray]]
_TRAVELS_AS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e8m0fnu": "uint8"}


def bfloat16() -> Any:
    """NumPy's type. Teaching NumPy that type takes over a second, so only a process that meets it does."""
    import ml_dtypes

    return ml_dtypes.bfloat16


def float_type(name: str) -> Any:
    """By its name in a safetensors file."""
    return bfloat16() if name == "BF16" else {"F64": np.float64, "F32": np.float32, "F16": np.float16}[name]


def read_tensors(folder: Path, *names: str) -> Tensors:
    """From the first of these files that exists, whole or in shards."""
    for name in names:
        if (folder / name).exists() and not name.endswith(".json"):
            return _read_file(folder / name)
        if (index := folder / f"{name.removesuffix('.index.json')}.index.json").exists():
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return {key: read for shard in shards for key, read in _read_file(folder / Path(shard).name).items()}
    raise FileNotFoundError(f"there is no {names[0]}")


def _read_file(path: Path) -> Tensors:
    if path.suffix == ".safetensors":
        with safe_open(path, "numpy") as file:
            return {name: partial(_read_safetensor, path, name) for name in file.keys()}  # noqa: SIM118
    import torch

    return tensors_of(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))


def _read_safetensor(path: Path, name: str) -> np.ndarray:
    """The file is opened for each tensor: its mapped pages would otherwise stay beside our copy of them."""
    with safe_open(path, "numpy") as file:
        kind = file.get_slice(name).get_dtype()
        if kind == "BF16":
            bfloat16()  # safetensors asks NumPy for the type by its name.
        if not kind.startswith("F8"):
            return file.get_tensor(name)
    with safe_open(path, "torch") as file:
        return to_numpy(file.get_tensor(name))


def tensors_of(state: Mapping[str, Any]) -> Tensors:
    """Of a torch state dict."""
    return {name: partial(to_numpy, tensor) for name, tensor in state.items()}


def to_numpy(tensor: Any) -> np.ndarray:
    """Shares the memory. NumPy has no bfloat16 or FP8 of its own, so those travel as integers."""
    import torch

    tensor, name = tensor.detach(), str(tensor.dtype).removeprefix("torch.")
    if name not in _TRAVELS_AS:
        return tensor.numpy()
    bfloat16()
    return tensor.view(getattr(torch, _TRAVELS_AS[name])).numpy().view(name)


def to_torch(array: np.ndarray) -> Any:
    import torch

    if (name := array.dtype.name) in _TRAVELS_AS:
        return torch.from_numpy(array.view(_TRAVELS_AS[name])).view(getattr(torch, name))
    return torch.from_numpy(array)
