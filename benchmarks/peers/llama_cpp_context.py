"""A llama.cpp model through its C interface, which llama-cpp-python builds for this processor.

As a program it quantises: python -m benchmarks.peers.llama_cpp_context FILE KIND...
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import llama_cpp as llama
import numpy as np

STEP_TOKENS = 512
# A token, its position, its sequence, and whether its logits are wanted.
Entry = tuple[int, int, int, bool]


class Context:
    def __init__(self, file: str, sequences: int, positions: int, unified: bool = True) -> None:
        """`positions` are those of the whole cache. If it is `unified`, sequences share their prefixes' memory."""
        llama.llama_backend_init()
        model, settings = (
            llama.llama_model_load_from_file(file.encode(), llama.llama_model_default_params()),
            llama.llama_context_default_params(),
        )
        settings.n_ctx, settings.n_seq_max, settings.kv_unified = positions, sequences, unified
        settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
        self.handle, self._batch = (
            llama.llama_init_from_model(model, settings),
            llama.llama_batch_init(STEP_TOKENS, 0, 1),
        )
        self.memory = llama.llama_get_memory(self.handle)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def decode(self, entries: Sequence[Entry]) -> None:
        batch = self._batch
        for index, (token, position, sequence, is_output) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, is_output
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        batch.n_tokens = len(entries)
        if status := llama.llama_decode(self.handle, batch):
            raise SystemExit(f"llama_decode returned {status}")

    def logits(self, index: int) -> np.ndarray:
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self.handle, index), (self._vocabulary,))


if __name__ == "__main__":
    for kind in sys.argv[2:]:
        options = llama.llama_model_quantize_default_params()
        options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama.llama_model_quantize(sys.argv[1].encode(), bytes(Path(sys.argv[1]).with_stem(kind)), options):
            raise SystemExit(f"cannot quantise to {kind}")
