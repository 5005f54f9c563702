"""The peers of the generation benchmark, and the settings from which each one's best is chosen."""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Measurement, measure_peer
from benchmarks.peers.work import Work
from benchmarks.workloads import Workload

VENVS = Path(__file__).parents[1] / "build" / "peers"


@dataclass(frozen=True)
class Peer:
    module: str
    settings: list[dict[str, Any]]
    # A folder that `make peers` fills with a venv and the converted models. None: the project's own venv.
    venv: str | None = None
    # The module that saves its logits.
    scorer: str | None = None

    def run(self, workload: Workload, settings: dict[str, Any], patience: float | None = None) -> Measurement:
        sampling = workload.n, workload.temperature, workload.top_p
        work = Work(
            self._path(workload.model), workload.tokens, workload.lengths, workload.eos, *sampling, settings, patience
        )
        return measure_peer(self.module, asdict(work), self._python)

    def logits(self, model: str, rows: list[list[int]]) -> Iterator[np.ndarray]:
        """[tokens, vocabulary] for each row."""
        assert self.scorer is not None
        with tempfile.TemporaryDirectory() as folder:
            work = {"model": self._path(model), "settings": self.settings[0], "tokens": rows, "folder": folder}
            measure_peer(self.scorer, work, self._python)
            yield from (np.load(f"{folder}/{number}.npy") for number in range(len(rows)))

    @property
    def _python(self) -> str:
        return str(VENVS / self.venv / "bin" / "python") if self.venv else sys.executable

    def _path(self, model: str) -> str:
        return str(VENVS / self.venv / model.rpartition("/")[2]) if self.venv else model


def _openvino(weights: list[str], **precision: str) -> Peer:
    settings = [
        {"tokens": tokens, "weights": kind, "precision": precision} for tokens in (256, 1024) for kind in weights
    ]
    return Peer("openvino_batching", settings, "openvino", "openvino_scoring")


def _llama_cpp(weights: str) -> Peer:
    settings = [{"weights": weights, "unified": unified} for unified in (False, True)]
    return Peer("llama_cpp_batching", settings, "llama_cpp", "llama_cpp_scoring")


PEERS = {
    "OpenVINO": _openvino(["16bit"]),
    "OpenVINO float32": _openvino(["16bit"], INFERENCE_PRECISION_HINT="f32", KV_CACHE_PRECISION="f32"),
    "OpenVINO int8": _openvino(["int8"]),
    "llama.cpp Q8_0": _llama_cpp("Q8_0"),
    "llama.cpp Q4_K_M": _llama_cpp("Q4_K_M"),
    "CTranslate2": Peer(
        "ctranslate2_batches", [{"replicas": 2, "rows": 16}, {"replicas": 1, "rows": 32}], "ctranslate2"
    ),
    "generate": Peer("transformers_models", [{"rows": 32}]),
    "generate_batch": Peer("transformers_models", [{"tokens": 256}]),
}
# By rowmill's precision.
RIVALS = {
    "default": ["OpenVINO", "llama.cpp Q8_0", "llama.cpp Q4_K_M"],
    "float32": ["OpenVINO float32", "CTranslate2", "generate", "generate_batch"],
    "int8": ["OpenVINO int8", "llama.cpp Q8_0"],
}
