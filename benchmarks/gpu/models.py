"""Qwen3's shapes with random weights, so that nothing is downloaded. Run as a module, it writes one to a folder."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple


class Shape(NamedTuple):
    width: int
    mlp_width: int
    layers: int
    heads: int
    tied_head: bool
    kv_heads: int = 8
    head_size: int = 128
    vocabulary: int = 151_936
    dtype: str = "bfloat16"

    @property
    def config(self) -> dict[str, Any]:
        return {
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied_head,
            "max_position_embeddings": 40_960,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
            "dtype": self.dtype,
        }

    @property
    def cache_bytes_per_token(self) -> int:
        """Keys and values, in a half type."""
        return 2 * 2 * self.layers * self.kv_heads * self.head_size


SHAPES = {
    "0.6b": Shape(1024, 3072, 28, 16, tied_head=True),
    "8b": Shape(4096, 12_288, 36, 32, tied_head=False),
    # To try the benchmark itself without a GPU, in Triton's interpreter.
    "tiny": Shape(64, 128, 1, 2, tied_head=False, kv_heads=1, head_size=16, vocabulary=512, dtype="float16"),
}


def write_model(shape: Shape, folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, Qwen3Config, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**shape.config), dtype=shape.dtype)
    unfinished = folder.with_name(f"{folder.name}-unfinished")
    model.save_pretrained(unfinished, max_shard_size="4GB")
    unfinished.rename(folder)


if __name__ == "__main__":
    write_model(SHAPES[sys.argv[1]], Path(sys.argv[2]))
    print(json.dumps({}))
