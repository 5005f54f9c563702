"""The `chat` workload on a dense, an expert and a recurrent model, against transformers at its best batch size."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.contestants import Peer
from benchmarks.harness import measure_in_float32, spread, verdict
from benchmarks.workloads import MODEL, Workload, workloads

_TARGET = 2.5
_FOLDER = Path(__file__).parents[1] / "build" / "random-models"
_GRANITE = "ibm-granite/granite-4.0-350m"
# About 400M parameters each, in the proportions of Qwen3-30B-A3B and Qwen3.5-0.8B.
_RANDOM: dict[str, dict[str, Any]] = {
    "qwen3_moe": {
        "hidden_size": 768, "num_hidden_layers": 14, "num_attention_heads": 12, "num_key_value_heads": 2,
        "head_dim": 64, "num_experts": 40, "num_experts_per_tok": 4, "moe_intermediate_size": 256,
        "norm_topk_prob": True,
    },
    "qwen3_5_text": {
        "hidden_size": 1024, "num_hidden_layers": 16, "num_attention_heads": 8, "num_key_value_heads": 2,
        "intermediate_size": 3584, "linear_num_value_heads": 16,
    },
}  # fmt: skip


def random_model(family: str) -> str:
    """Saved in bfloat16, as such models are published."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    if not (folder := _FOLDER / family).exists():
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **_RANDOM[family])
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        print(f"{family}: {model.num_parameters() / 1e6:.0f}M parameters", flush=True)
        for part in (model, tokenizer):
            part.save_pretrained(folder)
    return str(folder)


def contest(name: str, workload: Workload, sizes: list[int], repeats: int) -> bool:
    """The first round finds the peer's best batch size."""
    peer, ratios = Peer("transformers_models", []), []
    for _ in range(repeats):
        ours, tried = measure_in_float32(workload.rows, workload.job | {"hardware": {"batching": "packed"}}), {}
        for rows in sizes:
            tried[rows] = peer.run(workload, {"rows": rows}, min((run.seconds for run in tried.values()), default=None))
        sizes = [best := min(tried, key=lambda rows: tried[rows].seconds)]
        ratios.append(tried[best].seconds / ours.seconds)
        print(f"{name}: rowmill {ours.seconds:.1f} s, transformers {tried[best].seconds:.1f} s at {best}", flush=True)
    pairs = list(zip(ours.table["out_token_ids"].to_pylist(), tried[best].report["tokens"], strict=True))
    equal = sum(a == b for a, b in pairs)
    # Over thousands of tokens, a random model meets near ties between tokens or experts.
    agrees = equal >= len(pairs) * (0.9 if name in _RANDOM else 1)
    return verdict(name, f"{spread(ratios)}; {equal} of {len(pairs)} rows equal", median(ratios) >= _TARGET, agrees)


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), ["granite", *_RANDOM]
    parser.add_argument("--gsm8k", type=Path, help="a folder with train.jsonl and test.jsonl; else made-up prompts")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[32, 16])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    chat, results = workloads(arguments.gsm8k)["chat"], []
    for name in arguments.only:
        workload = replace(chat, model=random_model(name) if name in _RANDOM else _GRANITE)
        results.append(contest(name, workload, arguments.batch_sizes, arguments.repeats))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
