"""Saves llama.cpp's logits after every token of each row."""

import json
import sys
from pathlib import Path

import llama_cpp as llama
import numpy as np

from benchmarks.peers.llama_cpp_context import STEP_TOKENS, Context


def main() -> None:
    work = json.loads(Path(sys.argv[1]).read_text())
    context = Context(f"{work['model']}/{work['settings']['weights']}.gguf", 1, STEP_TOKENS)
    for number, row in enumerate(work["tokens"]):
        llama.llama_memory_clear(context.memory, True)
        context.decode([(token, at, 0, True) for at, token in enumerate(row)])
        np.save(f"{work['folder']}/{number}.npy", np.stack([context.logits(at) for at in range(len(row))]))
    print("{}")


if __name__ == "__main__":
    main()
