"""The perplexity of token ids under an OpenVINO model. The first of each row is only context."""

import json
import sys
from pathlib import Path

import numpy as np
import openvino


def main() -> None:
    work = json.loads(Path(sys.argv[1]).read_text())
    model = openvino.Core().compile_model(f"{work['model']}/openvino_model.xml", "CPU", work["precision"])
    request, losses = model.create_infer_request(), []
    for row in work["tokens"]:
        given = np.array([row[:-1]])
        inputs = {"input_ids": given, "attention_mask": np.ones_like(given), "beam_idx": np.zeros(1, np.int32)}
        request.reset_state()
        logits = request.infer(inputs | {"position_ids": np.arange(given.size)[None]})["logits"][0].astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        losses += (np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(given.size), row[1:]]).tolist()
    print(json.dumps({"perplexity": float(np.exp(np.mean(losses)))}))


if __name__ == "__main__":
    main()
