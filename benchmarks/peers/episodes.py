"""Episodes as a plain loop over transformers' `generate`, in float32: one row and one turn at a time."""

import json
import re
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def play(model: Any, tokenizer: Any, environment: Any, chat: list[dict[str, Any]], work: dict[str, Any]) -> None:
    names = sorted(name for name in vars(type(environment)) if name[0] != "_" and name not in ("reset", "get_reward"))
    tools = [getattr(environment, name) for name in names]
    for turn in range(1, work["max_turns"] + 1):
        inputs = tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=work["max_new_tokens"], do_sample=False)
        text = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]).removesuffix(tokenizer.eos_token)
        calls = list(map(json.loads, _CALL.findall(text)))
        content = _CALL.sub("", text).strip() if calls else text
        chat.append({"role": "assistant", "content": content, "tool_calls": [{"function": call} for call in calls]})
        if not calls or turn == work["max_turns"]:
            return
        for call in calls:
            try:
                reply = getattr(environment, call["name"])(**call["arguments"])
            except Exception as error:
                reply = {"error": str(error)}
            chat.append({"role": "tool", "content": str(reply)})


def main() -> None:
    work = json.loads(Path(sys.argv[1]).read_text())
    file, _, name = work["environment"].rpartition(":")
    make_environment, tokenizer = runpy.run_path(file)[name], AutoTokenizer.from_pretrained(work["model"])
    model = AutoModelForCausalLM.from_pretrained(work["model"], dtype=torch.float32)
    started, chats, rewards = time.perf_counter(), [], []
    for row in work["rows"]:
        (environment := make_environment()).reset(**row)
        chats.append([{"role": "system", "content": work["system"]}, {"role": "user", "content": row["request"]}])
        play(model, tokenizer, environment, chats[-1], work)
        rewards.append(environment.get_reward())
    print(json.dumps({"inference_seconds": time.perf_counter() - started, "chats": chats, "rewards": rewards}))


if __name__ == "__main__":
    main()
