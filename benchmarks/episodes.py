"""The example job `agent`: against a plain loop over transformers, with slow tools, and with ten times the rows."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from benchmarks.harness import measure_in_float32, measure_peer, measure_rowmill, read_jsonl, spread, verdict

_JOBS = Path(__file__).parents[1] / "jobs"
_ROWS, _SHOP = read_jsonl(_JOBS / "data/shop-requests.jsonl"), _JOBS / "data/shop.py"
_SPEED_TARGET, _SLOW_TOOLS_TARGET, _MEMORY_TARGET = 4.0, 1.2, 1.3
_SLOW_SHOP = """
import time

def _after_a_while(method):
    @functools.wraps(method)
    def slow(*arguments, **named):
        time.sleep(0.2)
        return method(*arguments, **named)
    return slow

for name in ("find_order", "cancel_order", "change_city", "change_sacks"):
    setattr(Shop, name, _after_a_while(getattr(Shop, name)))
"""


def agent_job(shop: Path = _SHOP) -> dict[str, Any]:
    job = yaml.safe_load((_JOBS / "agent.yaml").read_text())
    job["episode"]["environment"] = f"{shop}:Shop"
    return {section: job[section] for section in ("model", "prompt", "episode", "sampling")}


def requests(count: int) -> list[dict[str, Any]]:
    """The example's requests over and over, each for another customer."""
    rows = ((_ROWS[at % len(_ROWS)], f"C-{1000 + at}") for at in range(count))
    return [row | {"customer": new, "request": row["request"].replace(row["customer"], new)} for row, new in rows]


def against_transformers(repeats: int) -> bool:
    job, ratios, equal = agent_job(), [], 0
    work = {"model": job["model"]["uri"], "rows": _ROWS} | job["prompt"] | job["episode"] | job["sampling"]
    for _ in range(repeats):
        ours, theirs = measure_in_float32(_ROWS, job), measure_peer("episodes", work)
        chats = zip(ours.table["out_messages"].to_pylist(), theirs.report["chats"], strict=True)
        rewards = zip(ours.table["out_reward"].to_pylist(), theirs.report["rewards"], strict=True)
        equal = sum(_said(a) == _said(b) and x == y for (a, b), (x, y) in zip(chats, rewards, strict=True))
        ratios.append(theirs.seconds / ours.seconds)
        calls = [len(calls) for calls in ours.table["out_tool_calls"].to_pylist()]
        print(
            f"rowmill {ours.seconds:.1f} s, transformers {theirs.seconds:.1f} s; {sum(calls)} calls, two or more in "
            f"{sum(count > 1 for count in calls)} episodes; {sum(theirs.report['rewards']):.0f} solved",
            flush=True,
        )
    summary = f"{spread(ratios)}; {equal} of {len(_ROWS)} transcripts are equal"
    return verdict("transformers", summary, median(ratios) >= _SPEED_TARGET, equal == len(_ROWS))


def _said(chat: list[dict[str, Any]]) -> list[Any]:
    def call(function: dict[str, Any]) -> tuple[str, Any]:
        arguments = function["arguments"]
        return function["name"], json.loads(arguments) if isinstance(arguments, str) else arguments

    return [
        (message["role"], message["content"], [call(made["function"]) for made in message.get("tool_calls") or ()])
        for message in chat
    ]


def slow_tools(repeats: int) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        (slow := Path(scratch, "shop.py")).write_text(f"import functools\n{_SHOP.read_text()}{_SLOW_SHOP}")
        pairs = [[measure_rowmill(requests(64), agent_job(shop)) for shop in (_SHOP, slow)] for _ in range(repeats)]
    ratios = [slow.seconds / instant.seconds for instant, slow in pairs]
    agrees = all(instant.table["out_token_ids"] == slow.table["out_token_ids"] for instant, slow in pairs)
    summary = f"tools that sleep 0.2 s take {spread(ratios)} the {pairs[0][0].seconds:.1f} s of instant ones"
    return verdict("slow tools", summary, median(ratios) <= _SLOW_TOOLS_TARGET, agrees)


def memory() -> bool:
    few, many = (measure_rowmill(requests(count), agent_job(), statuses=(0, 3)) for count in (64, 640))
    ratio = many.peak_bytes / few.peak_bytes
    summary = f"640 episodes take {ratio:.2f}x the {few.peak_bytes / 1e9:.2f} GB of 64, and {many.seconds:.0f} s"
    return verdict("memory", summary, ratio <= _MEMORY_TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=["transformers", "slow_tools", "memory"])
    arguments = parser.parse_args()
    contests = {
        "transformers": lambda: against_transformers(arguments.repeats),
        "slow_tools": lambda: slow_tools(arguments.repeats),
        "memory": memory,
    }
    results = [contest() for name, contest in contests.items() if name in (arguments.only or contests)]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
