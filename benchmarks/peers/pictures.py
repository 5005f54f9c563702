"""transformers' processor and `generate`, at the batch size that is fastest on the first rows."""

import json
import sys
import time
from pathlib import Path

import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor


def main() -> None:
    work = json.loads(Path(sys.argv[1]).read_text())
    pixels = AutoImageProcessor.from_pretrained(work["model"], backend="pil")
    processor = AutoProcessor.from_pretrained(work["model"], image_processor=pixels, padding_side="left")
    model = AutoModelForImageTextToText.from_pretrained(work["model"], dtype=torch.float32)
    eos, rows, sizes = model.generation_config.eos_token_id, work["rows"], work["batch_sizes"]

    def generate(some: list[dict[str, str]], size: int) -> tuple[float, list[list[int]]]:
        started, found = time.perf_counter(), []
        for batch in (some[start : start + size] for start in range(0, len(some), size)):
            parts = ([{"type": "image"}, {"type": "text", "text": row["prompt"]}] for row in batch)
            chats = [[{"role": "user", "content": own}] for own in parts]
            texts = processor.apply_chat_template(chats, add_generation_prompt=True)
            images = [[ImageOps.exif_transpose(Image.open(row["image"])).convert("RGB")] for row in batch]
            inputs = processor(images=images, text=texts, padding=True, return_tensors="pt")
            output = model.generate(**inputs, max_new_tokens=work["new_tokens"], do_sample=False)
            found += output[:, inputs["input_ids"].shape[1] :].tolist()
        return time.perf_counter() - started, [own[: own.index(eos) + 1] if eos in own else own for own in found]

    best = min(sizes, key=lambda size: generate(rows[: max(sizes)], size)[0]) if sizes[1:] else sizes[0]
    seconds, tokens = generate(rows, best)
    print(json.dumps({"inference_seconds": seconds, "batch_size": best, "tokens": tokens}))


if __name__ == "__main__":
    main()
