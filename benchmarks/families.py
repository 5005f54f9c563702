"""Each model family against its own library, on a real model. Times nothing."""

import argparse
import csv
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

from benchmarks.harness import measure_in_float32, read_jsonl, verdict

_TOLERANCE = 1e-4
_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def run(model: str, task: dict[str, Any], rows: list[dict[str, Any]], **sections: Any) -> dict[str, list[Any]]:
    return measure_in_float32(rows, {"model": {"uri": model}, "task": task} | sections).table.to_pydict()


def agreement(model: str, ours: list[tuple[Any, float]], theirs: list[tuple[Any, float]], note: str = "") -> bool:
    """Each side is (the answer, its score) for each row."""
    equal = sum(a == b for (a, _), (b, _) in zip(ours, theirs, strict=True))
    gap = np.abs(np.subtract([score for _, score in ours], [score for _, score in theirs])).max()
    summary = f"{equal} of {len(ours)} answers equal, scores within {gap:.1g}{note}"
    return verdict(model, summary, agrees=equal == len(ours) and gap < _TOLERANCE)


def seq2seq(model: str, questions: list[str]) -> bool:
    texts = [f"Translate to German: {text}" for text in questions]
    found = run(model, {}, [{"prompt": text} for text in texts], sampling={"max_new_tokens": 24})
    tokenizer, network = AutoTokenizer.from_pretrained(model), AutoModelForSeq2SeqLM.from_pretrained(model)
    theirs = []
    for text in texts:
        ids = tokenizer(text, return_tensors="pt")
        tokens = network.generate(**ids, max_new_tokens=24, do_sample=False)[:, 1:]
        answer = (
            tokens[0].tolist(),
            tokenizer.decode(tokens[0], skip_special_tokens=True, clean_up_tokenization_spaces=False),
        )
        theirs.append((answer, -network(**ids, labels=tokens).loss.item()))
    rows = zip(found["out_token_ids"], found["out_text"], found["out_logprob"], strict=True)
    return agreement(model, [((tokens, text), logprob / len(tokens)) for tokens, text, logprob in rows], theirs)


def masked(model: str, questions: list[str]) -> bool:
    texts = [f"{text.rpartition(' ')[0]} [MASK]?" for text in questions]
    found = run(model, {"kind": "fill_mask"}, [{"prompt": text} for text in texts])["out_top"]
    theirs = [(row[0]["token_str"], row[0]["score"]) for row in pipeline("fill-mask", model)(texts)]
    return agreement(model, [(row[0][0]["token"], row[0][0]["score"]) for row in found], theirs)


def tagger(model: str, texts: list[str]) -> bool:
    found = run(model, {"kind": "tag"}, [{"prompt": text} for text in texts])["out_entities"]

    def answer(entities: list[dict[str, Any]], label: str) -> tuple[Any, float]:
        return [(each[label], each["start"], each["end"]) for each in entities], sum(e["score"] for e in entities)

    theirs = pipeline("token-classification", model, aggregation_strategy="first")(texts)
    ours, note = [answer(row, "label") for row in found], f"; {sum(map(len, found))} entities"
    return agreement(model, ours, [answer(row, "entity_group") for row in theirs], note)


def classifier(model: str, found: dict[str, list[Any]], theirs: list[dict[str, Any]], labels: list[int]) -> bool:
    ours = list(zip(found["out_label"], found["out_score"], strict=True))
    right = sum(np.equal(found["out_label_index"], labels))
    return agreement(model, ours, [(row["label"], row["score"]) for row in theirs], f"; {right} right")


def sentiment(path: Path) -> bool:
    rows = list(csv.DictReader(path.read_text().splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE))
    texts = [row.get("sentence") or row["text_a"] for row in rows]
    found = run(_SST2, {"kind": "classify"}, [{"prompt": text} for text in texts])
    theirs = pipeline("text-classification", _SST2)(texts, batch_size=8)
    return classifier(_SST2, found, theirs, [int(row["label"]) for row in rows])


def images(model: str, folder: Path) -> bool:
    labels = sorted(csv.reader((folder / "labels.csv").read_text().splitlines()[1:]))
    found = run(model, {"kind": "classify"}, [], input={"uri": str(folder.resolve()), "format": "images"})
    theirs = [row[0] for row in pipeline("image-classification", model)([Image.open(path) for path in found["image"]])]
    return classifier(model, found, theirs, [int(next(cell for cell in row if cell.isdecimal())) for row in labels])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sst2", type=Path, help="SST-2's dev.tsv")
    parser.add_argument("--images", type=Path, help="a folder of images, with a labels.csv of names and class indexes")
    parser.add_argument("--gsm8k", type=Path, help="a folder with test.jsonl, whose questions have names to tag")
    arguments = parser.parse_args()
    questions = [row["question"] for row in read_jsonl(Path(__file__).parents[1] / "jobs/data/questions.jsonl")][:16]
    torch.set_grad_enabled(False)
    results = [seq2seq("google/flan-t5-small", questions), masked("google-bert/bert-base-uncased", questions)]
    # The last text passes the window of ModernBERT's sliding layers.
    results.append(masked("answerdotai/ModernBERT-base", [*questions, " ".join(questions)]))
    if arguments.gsm8k:
        texts = [row["question"] for row in read_jsonl(arguments.gsm8k / "test.jsonl")][:200]
        results.append(tagger("dslim/bert-base-NER", texts))
    results += [sentiment(arguments.sst2)] if arguments.sst2 else []
    for model in ("microsoft/resnet-50", "google/vit-base-patch16-224") if arguments.images else ():
        results.append(images(model, arguments.images))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
