"""The tool-call example's calls, against those that transformers generates and parses. Times nothing."""

import json
import sys
from pathlib import Path
from typing import Any

import jsonschema
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import measure_in_float32, read_jsonl, verdict

_DATA = Path(__file__).parents[1] / "jobs" / "data"
_MODEL, _NEW_TOKENS, _BATCH = "ibm-granite/granite-4.0-350m", 96, 8
_CALLS = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
_TEMPLATE = {"start_anchor": "assistant<|end_of_role|>", "fields": {"calls": _CALLS, "text": {}}}


def ours(rows: list[dict[str, Any]], tools: list[dict[str, Any]], choice: str) -> list[list[dict[str, Any]]]:
    job = {"model": {"uri": _MODEL}, "prompt": {"column": "question", "tools": tools}}
    job["sampling"] = {"max_new_tokens": _NEW_TOKENS, "tool_choice": choice}
    run = measure_in_float32(rows, job | {"metrics": [{"kind": "tool_accuracy", "target": "calls"}]}, statuses=(0, 3))
    print(f"{choice}: accuracy {run.report['metrics'][0]['value']:.3f}, {run.report['rows_failed']} failed", flush=True)
    found = run.table["out_tool_calls"].to_pylist()
    return [[call | {"arguments": json.loads(call["arguments"])} for call in calls] for calls in found]


def theirs(rows: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    tokenizer, found = AutoTokenizer.from_pretrained(_MODEL, padding_side="left"), []
    model = AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    for start in range(0, len(rows), _BATCH):
        chats = [[{"role": "user", "content": row["question"]}] for row in rows[start : start + _BATCH]]
        inputs = tokenizer.apply_chat_template(
            chats, tools, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        replies = model.generate(**inputs, max_new_tokens=_NEW_TOKENS, do_sample=False)[
            :, inputs["input_ids"].shape[1] :
        ]
        found += [each.get("calls", []) for each in tokenizer.parse_response(replies, _TEMPLATE, prefix="")]
    return found


def main() -> None:
    rows, tools = read_jsonl(_DATA / "tool-questions.jsonl"), yaml.safe_load((_DATA / "tools.yaml").read_text())
    schemas = {
        tool["function"]["name"]: jsonschema.Draft202012Validator(tool["function"]["parameters"]) for tool in tools
    }
    required = ours(rows, tools, "required")
    valid = sum(
        bool(own) and all(schemas[call["name"]].is_valid(call["arguments"]) for call in own) for own in required
    )
    equal = sum(a == b for a, b in zip(ours(rows, tools, "auto"), theirs(rows, tools), strict=True))
    summary = f"{equal} of {len(rows)} rows have transformers' calls; with `required`, {valid} have only valid ones"
    sys.exit(0 if verdict("tool calls", summary, agrees=equal == valid == len(rows)) else 1)


if __name__ == "__main__":
    main()
