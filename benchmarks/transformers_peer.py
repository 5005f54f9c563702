"""One left-padded batch through transformers' `generate`. Takes a workload's JSON file, prints tokens and seconds."""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import MODEL, Workload


def main() -> None:
    workload = Workload(**json.loads(Path(sys.argv[1]).read_text()))
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    eos = model.generation_config.eos_token_id
    if workload.ignore_eos:
        model.generation_config.eos_token_id = eos = None
    texts = workload.prompts
    if workload.chat:
        chats = [[{"role": "user", "content": text}] for text in texts]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    batch = tokenizer(texts, padding=True, add_special_tokens=not workload.chat, return_tensors="pt")
    started = time.perf_counter()
    output = model.generate(**batch, max_new_tokens=workload.max_new_tokens, do_sample=False)
    seconds = time.perf_counter() - started
    rows = output[:, batch["input_ids"].shape[1] :].tolist()
    tokens = [row[: row.index(eos) + 1] if eos in row else row for row in rows]
    print(json.dumps({"inference_seconds": seconds, "tokens": tokens}))


if __name__ == "__main__":
    main()
