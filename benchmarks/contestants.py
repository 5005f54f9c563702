"""The peers of the generation benchmark, and the settings from which each one's best is chosen."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import Measurement, measure_peer
from benchmarks.peers.work import Work
from benchmarks.workloads import Workload

VENVS = Path(__file__).parents[1] / "build" / "peers"


@dataclass(frozen=True)
class Peer:
    module: str
    settings: list[dict[str, Any]]
    # A folder that `make peers` fills with a venv and the converted model. None: the project's own venv.
    venv: str | None = None

    def run(self, workload: Workload, settings: dict[str, Any], patience: float | None = None) -> Measurement:
        python, model = sys.executable, workload.model
        if self.venv:
            python, model = str(VENVS / self.venv / "bin" / "python"), str(VENVS / self.venv / "model")
        sampling = workload.n, workload.temperature, workload.top_p
        work = Work(model, workload.tokens, workload.lengths, workload.eos, *sampling, settings, patience)
        return measure_peer(self.module, asdict(work), python)


PEERS = {
    "OpenVINO": Peer(
        "openvino_batching",
        [{"tokens": tokens, "weights": kind} for tokens in (256, 1024) for kind in ("float32", "bfloat16")],
        "openvino",
    ),
    "OpenVINO int8": Peer(
        "openvino_batching",
        [
            {"tokens": tokens, "weights": "int8", "cache": cache}
            for tokens, cache in ((256, "u8"), (1024, "u8"), (256, "f32"))
        ],
        "openvino",
    ),
    "CTranslate2": Peer(
        "ctranslate2_batches", [{"replicas": 2, "rows": 16}, {"replicas": 1, "rows": 32}], "ctranslate2"
    ),
    "generate": Peer("transformers_models", [{"rows": 32}]),
    "generate_batch": Peer("transformers_models", [{"tokens": 256}]),
}
