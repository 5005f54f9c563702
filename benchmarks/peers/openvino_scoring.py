"""Saves an OpenVINO model's logits after every token of each row. They are a prefill's, without a cache."""

import json
import sys
from pathlib import Path

import numpy as np
import openvino


def main() -> None:
    work = json.loads(Path(sys.argv[1]).read_text())
    file, precision = (
        f"{work['model']}/{work['settings']['weights']}/openvino_model.xml",
        work["settings"].get("precision", {}),
    )
    request = openvino.Core().compile_model(file, "CPU", precision).create_infer_request()
    for number, row in enumerate(work["tokens"]):
        given = np.array([row])
        inputs = {"input_ids": given, "attention_mask": np.ones_like(given), "beam_idx": np.zeros(1, np.int32)}
        request.reset_state()
        logits = request.infer(inputs | {"position_ids": np.arange(given.size)[None]})["logits"][0]
        np.save(f"{work['folder']}/{number}.npy", logits)
    print("{}")


if __name__ == "__main__":
    main()
