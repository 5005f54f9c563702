"""Reads a checkpoint's tensors as NumPy arrays, one at a time."""

import json
import math
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

# By name, a function that reads the tensor.
Tensors = dict[str, Callable[[], np.ndarray]]
# Types that pass between torch and NumPy only as integers of the same size.
_VIEWED_AS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e8m0fnu": "uint8"}
# NumPy's names of the types in a safetensors file.
_STORED_TYPES = {
    "BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}  # fmt: skip


def bfloat16() -> Any:
    """NumPy's bfloat16 type. Importing it takes over a second, so only a process that needs it does."""
    import ml_dtypes

    return ml_dtypes.bfloat16


def float_type(name: str) -> Any:
    """The NumPy type for a float type's name in a safetensors file."""
    return bfloat16() if name == "BF16" else {"F64": np.float64, "F32": np.float32, "F16": np.float16}[name]


def read_tensors(folder: Path, *names: str) -> Tensors:
    """The tensors of the first of these files that exists, as one file or as shards with an index."""
    for name in names:
        if (folder / name).exists() and not name.endswith(".json"):
            return _read_file(folder / name)
        if (index := folder / f"{name.removesuffix('.index.json')}.index.json").exists():
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return {key: read for shard in shards for key, read in _read_file(folder / Path(shard).name).items()}
    raise FileNotFoundError(f"there is no {names[0]}")


def _read_file(path: Path) -> Tensors:
    if path.suffix == ".safetensors":
        return _read_header(path)
    import torch

    return tensors_of(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))


def _read_header(path: Path) -> Tensors:
    """Check the file with safetensors, and return readers that go straight to each tensor's offset.

    A file that stayed open would keep its mapped pages beside our copy of them. Opening it for each tensor would parse
    the header each time, which takes hours for a checkpoint that stores 25,000 experts one by one.
    """
    with safe_open(path, "numpy") as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {name: partial(_read_safetensor, path, file.tell(), header[name]) for name in checked.keys()}  # noqa: SIM118


def _read_safetensor(path: Path, data_start: int, entry: dict[str, Any]) -> np.ndarray:
    if (kind := _STORED_TYPES.get(entry["dtype"])) is None:
        raise ValueError(f"{path.name} has a tensor of the type {entry['dtype']}, which rowmill does not read")
    if kind in _VIEWED_AS:
        bfloat16()  # NumPy learns the FP8 types with it.
    shape, offset = entry["shape"], data_start + entry["data_offsets"][0]
    return np.fromfile(path, _VIEWED_AS.get(kind, kind), math.prod(shape), offset=offset).view(kind).reshape(shape)


def tensors_of(state: Mapping[str, Any]) -> Tensors:
    """Readers for the tensors of a torch state dict."""
    return {name: partial(to_numpy, tensor) for name, tensor in state.items()}


def to_numpy(tensor: Any) -> np.ndarray:
    """A NumPy view of a torch tensor, also in bfloat16 and FP8."""
    import torch

    tensor, name = tensor.detach(), str(tensor.dtype).removeprefix("torch.")
    if name not in _VIEWED_AS:
        return tensor.numpy()
    bfloat16()
    return tensor.view(getattr(torch, _VIEWED_AS[name])).numpy().view(name)


def to_torch(array: np.ndarray) -> Any:
    import torch

    if (name := array.dtype.name) in _VIEWED_AS:
        return torch.from_numpy(array.view(_VIEWED_AS[name])).view(getattr(torch, name))
    return torch.from_numpy(array)
