"""Reads a mesh-transformer-jax GPT-J slim checkpoint, under the tensor names of transformers' GPT-J."""

from functools import partial
from pathlib import Path

import numpy as np

from rowmill.backends.model.tensors import Tensors, bfloat16

# The arrays have no names: they come in the order of the flattened parameter tree. Beside each, how its shards join.
_LAYER = {
    "attn.q_proj.weight": "outputs", "attn.v_proj.weight": "outputs", "attn.k_proj.weight": "outputs",
    "attn.out_proj.weight": "inputs", "mlp.fc_in.bias": "outputs", "mlp.fc_in.weight": "outputs",
    "mlp.fc_out.bias": "sum", "mlp.fc_out.weight": "inputs", "ln_1.bias": "first", "ln_1.weight": "first",
}  # fmt: skip
_EMBEDDING = {"wte.bias": "sum", "wte.weight": "inputs"}
_HEAD = {"lm_head.bias": "outputs", "lm_head.weight": "outputs", "ln_f.bias": "first", "ln_f.weight": "first"}


def read_slim(folder: Path, depth: int) -> Tensors:
    layers = {f"h.{index}.{name}": join for index in sorted(map(str, range(depth))) for name, join in _LAYER.items()}
    joins = _EMBEDDING | layers | _HEAD
    shards = [_arrays_of(folder / f"shard_{index}") for index in range(len(list(folder.glob("shard_*"))))]
    # The step count may follow the parameters.
    if counts := {len(shard) for shard in shards} - {len(joins), len(joins) + 1}:
        raise ValueError(
            f"a shard holds {min(counts)} arrays, and a slim checkpoint of {depth} layers has {len(joins)}. "
            "For another size than 6B, put a GPT-J config.json beside the shards"
        )

    def read(position: int, join: str) -> np.ndarray:
        pieces = [_load(*shard[position]) for shard in (shards[:1] if join == "first" else shards)]
        if join == "sum":
            return np.array(pieces, np.float32).sum(axis=0)
        return np.concatenate(pieces, axis=0 if join == "inputs" else -1).T

    tensors: Tensors = {name: partial(read, position, join) for position, (name, join) in enumerate(joins.items())}
    table, bias = tensors["wte.weight"], tensors.pop("wte.bias")
    return tensors | {"wte.weight": lambda: table().T + bias()}


def _arrays_of(shard: Path) -> list[tuple[Path, str]]:
    arrays = []
    for path in sorted(shard.glob("*.npz"), key=lambda path: int(path.stem)):
        with np.load(path) as archive:
            arrays += [(path, f"arr_{index}") for index in range(len(archive.files))]
    return arrays


def _load(path: Path, name: str) -> np.ndarray:
    with np.load(path) as archive:
        array = archive[name]
    array = array.view(bfloat16()) if array.dtype == np.dtype("V2") else array
    return array[0] if array.ndim > 1 and len(array) == 1 else array
