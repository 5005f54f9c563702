"""Models of published shapes with random weights, so that nothing is downloaded. Run as a module, it writes some."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).parents[2] / "build" / "gpu-models"


class Shape(NamedTuple):
    """Of Qwen3, or of BERT."""

    width: int
    mlp_width: int
    layers: int
    heads: int
    tied_head: bool
    kv_heads: int = 8
    head_size: int = 128
    vocabulary: int = 151_936
    dtype: str = "bfloat16"
    is_encoder: bool = False

    @property
    def config(self) -> dict[str, Any]:
        sizes = {"hidden_size": self.width, "intermediate_size": self.mlp_width, "vocab_size": self.vocabulary}
        sizes |= {"num_hidden_layers": self.layers, "num_attention_heads": self.heads, "dtype": self.dtype}
        if self.is_encoder:
            return sizes
        return sizes | {
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "tie_word_embeddings": self.tied_head,
            "max_position_embeddings": 40_960,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        }

    @property
    def products(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each matrix of a layer."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "qkv": (queries + 2 * keys, self.width),
            "out": (self.width, queries),
            "up": ((1 if self.is_encoder else 2) * self.mlp_width, self.width),
            "down": (self.width, self.mlp_width),
        }

    @property
    def layer_weights(self) -> int:
        """Of all layers together."""
        return self.layers * sum(outputs * inputs for outputs, inputs in self.products.values())

    @property
    def cache_bytes_per_token(self) -> int:
        """Keys and values, in a half type."""
        return 2 * 2 * self.layers * self.kv_heads * self.head_size


_TINY = Shape(64, 128, 1, 2, tied_head=False, kv_heads=1, head_size=16, vocabulary=512, dtype="float16")
SHAPES = {
    "0.6b": Shape(1024, 3072, 28, 16, tied_head=True),
    "8b": Shape(4096, 12_288, 36, 32, tied_head=False),
    "bert": Shape(768, 3072, 12, 12, tied_head=False, kv_heads=12, head_size=64, vocabulary=30_522, is_encoder=True),
    # To try the benchmark itself without a GPU, in Triton's interpreter.
    "tiny": _TINY,
    "tiny-bert": _TINY._replace(kv_heads=2, head_size=32, is_encoder=True),
}


def write_model(shape: Shape, folder: Path) -> None:
    import torch
    from transformers import AutoModel, AutoModelForCausalLM, BertConfig, Qwen3Config, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    kind, config = (AutoModel, BertConfig) if shape.is_encoder else (AutoModelForCausalLM, Qwen3Config)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = kind.from_config(config(**shape.config), dtype=shape.dtype)
    folder.parent.mkdir(parents=True, exist_ok=True)
    model.save_pretrained(unfinished := tempfile.mkdtemp(dir=folder.parent), max_shard_size="4GB")
    Path(unfinished).rename(folder)


if __name__ == "__main__":
    for name in (name for name in sys.argv[1:] if not (FOLDER / name).exists()):
        write_model(SHAPES[name], FOLDER / name)
    print(json.dumps({}))
