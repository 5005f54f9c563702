"""Text models that are not causal, against transformers and sentence-transformers."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import pipeline

from rowmill.backends.kernels.cpu.matrices import PackedMatrix
from rowmill.backends.model.families import SUPPORT
from rowmill.runner.audit.crosscheck import crosscheck
from rowmill.runner.audit.verify import verify
from rowmill.runner.tasks import TASKS
from rowmill.schemas import JobError, load_job
from tests.support.encoders import file_of, picture, saved, word_tokenizer
from tests.support.marks import slow, slow_except
from tests.support.models import load_reference, random_model, tokenizer_of
from tests.support.recordings import beeps, save_whisper, wav
from tests.support.texts import byte_level_tokenizer, prompts

pytestmark = pytest.mark.usefixtures("in_float32")

TEXTS = prompts(9, longest=12)
MODEL = {"uri": "model"}
CLASSIFY, EMBED = {"kind": "classify", "top_n": 3}, {"kind": "embed"}
ENGINES = [("Bert", "packed"), ("DistilBert", "packed"), ("Roberta", "packed"), ("XLMRoberta", "packed")]
ENGINES += [("ModernBert", "packed"), ("Bert", "left_pad"), ("Electra", "auto")]


@pytest.mark.parametrize(
    ("family", "batching"),
    slow_except(
        [("Bert", "packed"), ("ModernBert", "packed"), ("Bert", "left_pad"), ("Llama", "auto")],
        [*ENGINES, ("Llama", "auto")],
    ),
)
def test_classify_texts_and_pairs(mill, family, batching):
    saved(mill.folder / "model", f"{family}ForSequenceClassification", num_labels=4)
    theirs, rows = (
        pipeline("text-classification", str(mill.folder / "model"), top_k=3),
        [{"prompt": t, "other": t[:9]} for t in TEXTS],
    )
    for task, inputs in (
        (CLASSIFY, TEXTS),
        (CLASSIFY | {"pair_column": "other"}, [{"text": t, "text_pair": t[:9]} for t in TEXTS]),
    ):
        run = mill.run(rows, model=MODEL, task=task, hardware={"batching": batching})
        for top, expected in zip(run["out_top"], theirs(inputs), strict=True):
            assert [guess["label"] for guess in top] == [guess["label"] for guess in expected]
            assert [guess["score"] for guess in top] == pytest.approx([guess["score"] for guess in expected], abs=1e-4)
        assert run["out_label"] == [f"LABEL_{index}" for index in run["out_label_index"]]
    assert run.result.reproducibility == ("row" if batching == "packed" else "batch")


def test_multi_label_scores_truncation_and_accuracy(mill):
    saved(
        mill.folder / "model",
        "RobertaForSequenceClassification",
        num_labels=3,
        problem_type="multi_label_classification",
    )
    texts, theirs = ["the mill", "stone " * 99], pipeline("text-classification", str(mill.folder / "model"))
    expected = theirs(texts, truncation=True, max_length=62)
    wrong = next(label for label in theirs.model.config.label2id if label != expected[1]["label"])
    rows = [{"prompt": t, "gold": gold} for t, gold in zip(texts, [expected[0]["label"].lower(), wrong], strict=True)]
    run = mill.run(rows, model=MODEL, task=CLASSIFY, metrics=[{"kind": "accuracy", "target": "gold"}])
    assert run["out_score"] == pytest.approx([each["score"] for each in expected], abs=1e-4)
    assert (run["out_truncated_tokens"], run.result.metrics[0]["value"]) == ([0, 39], 0.5)


@pytest.mark.parametrize(("family", "batching"), ENGINES)
def test_fill_mask(mill, family, batching):
    saved(mill.folder / "model", f"{family}ForMaskedLM")
    texts = ["the [MASK] turns [MASK]", "[MASK] water , slow water [MASK] ?", "no mask"]
    run = mill.run(texts, model=MODEL, task={"kind": "fill_mask", "top_n": 2}, hardware={"batching": batching})
    expected = [
        guess
        for row in pipeline("fill-mask", str(mill.folder / "model"), top_k=2)(texts[:2])
        for mask in row
        for guess in mask
    ]
    guesses = [guess for row in run["out_top"][:2] for mask in row for guess in mask]
    assert [guess["token_id"] for guess in guesses] == [guess["token"] for guess in expected]
    assert [guess["score"] for guess in guesses] == pytest.approx([guess["score"] for guess in expected], abs=1e-4)
    assert run.error_codes == [None, None, "no_mask"]


@pytest.mark.parametrize(
    ("family", "pooling", "after"),
    [
        ("Bert", "mean", "normalize"),
        ("Bert", "cls", "dense"),
        ("DistilBert", "max", ""),
        ("ModernBert", "mean", ""),
        ("MPNet", "weightedmean", ""),
        ("Llama", "lasttoken", ""),
    ],
)
def test_embed_follows_the_models_own_modules(mill, family, pooling, after):
    saved(mill.folder / "base", f"{family}Model")
    last = {"normalize": [modules.Normalize()], "dense": [modules.Dense(48, 7)], "": []}[after]
    stack = [modules.Transformer(str(mill.folder / "base"), max_seq_length=20), modules.Pooling(48, pooling), *last]
    theirs = SentenceTransformer(modules=stack, device="cpu")
    theirs.save(str(mill.folder / "model"), create_model_card=False)
    run, expected = mill.run([*TEXTS, {"prompt": None}], model=MODEL, task=EMBED), theirs.encode(TEXTS)
    assert run.table.schema.field("out_embedding").type.list_size == expected.shape[1]
    np.testing.assert_allclose(run["out_embedding"][:-1], expected, atol=1e-4)
    assert run["out_embedding"][-1] is None and max(run["out_truncated_tokens"][:-1]) > 0


def test_the_job_can_set_pooling_and_normalisation(mill):
    model = saved(mill.folder / "model", "BertForMaskedLM")
    (embedding,) = mill.run(["the mill"], model=MODEL, task=EMBED | {"pooling": "cls", "normalize": True})[
        "out_embedding"
    ]
    first = model.bert(**word_tokenizer()("the mill", return_tensors="pt")).last_hidden_state[0, 0]
    assert embedding == pytest.approx((first / first.norm()).tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        slow("BertForSequenceClassification", CLASSIFY),
        ("BertModel", EMBED),
        ("ModernBertModel", EMBED),
        slow("DistilBertForMaskedLM", {"kind": "fill_mask"}),
    ],
)
def test_packed_encoders_give_the_same_bits(mill, name, task):
    saved(mill.folder / "model", name)
    rows = [f"[MASK] {text}" for text in TEXTS]
    variants = [{"max_batch_rows": 1}, {"max_batch_rows": 5, "threads": 3}, {"max_batch_tokens": 64}, {"threads": 2}]
    runs = [mill.run(rows, model=MODEL, task=task, hardware=hardware) for hardware in variants]
    assert len({run.result.counters["steps"] for run in runs}) == 4
    assert all(run.table == runs[0].table for run in runs)
    assert verify(str(runs[0].folder), 9, 0, [])["ok"]


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "BartForConditionalGeneration"])
def test_encoder_decoder_models(mill, name):
    model, tokenizer = saved(mill.folder / "model", name), word_tokenizer()
    sources = [torch.tensor([tokenizer.encode(text)]) for text in TEXTS]

    def logprob(source, tokens):
        return -model(input_ids=source, labels=torch.tensor([tokens])).loss.item() * len(tokens)

    greedy = mill.run(TEXTS, model=MODEL, sampling={"repetition_penalty": 1.5})
    options = {"max_new_tokens": 8, "do_sample": False, "repetition_penalty": 1.5}
    assert greedy["out_token_ids"] == [model.generate(source, **options)[0, 1:].tolist() for source in sources]
    sampled = mill.run(TEXTS, model=MODEL, sampling={"n": 3, "temperature": 1})
    expected = [
        logprob(sources[row], tokens) for row, tokens in zip(sampled["out_row"], sampled["out_token_ids"], strict=True)
    ]
    assert sampled["out_logprob"] == pytest.approx(expected, abs=1e-3)
    assert verify(str(sampled.folder), 9, 0, [])["problems"] == []
    rows = [
        {"prompt": text, "options": ["mill", "old slow wheel", "a river"][index % 3 :]}
        for index, text in enumerate(TEXTS)
    ]
    chosen = mill.run(rows, model=MODEL, task={"kind": "choose", "choices_column": "options"})
    for source, row, logprobs in zip(sources, rows, chosen["out_choice_logprobs"], strict=True):
        endings = tokenizer(row["options"], add_special_tokens=False)["input_ids"]
        assert logprobs == pytest.approx([logprob(source, ending) for ending in endings], abs=1e-3)


def test_embed_with_a_causal_model(mill):
    (embedding,) = mill.run(["the mill"], task=EMBED)["out_embedding"]
    states = (
        load_reference(mill.model).model(**tokenizer_of(mill.model)("the mill", return_tensors="pt")).last_hidden_state
    )
    assert embedding == pytest.approx(states[0, -1].tolist(), abs=1e-4)


CLASSES = {
    "seq2seq": "T5ForConditionalGeneration",
    "classifier": "BertForSequenceClassification",
    "tagger": "BertForTokenClassification",
    "masked": "BertForMaskedLM",
    "encoder": "BertModel",
    "image classifier": "ViTForImageClassification",
    "image encoder": "ViTModel",
}


def job_for(mill, family, task, **sections):
    if not (mill.folder / "model").exists():
        if family == "causal":
            random_model("llama").save_pretrained(mill.folder / "model")
            byte_level_tokenizer().save_pretrained(mill.folder / "model")
        elif family == "speech":
            save_whisper(mill.folder / "model")
        else:
            saved(mill.folder / "model", CLASSES[family])
    (mill.folder / "a.wav").write_bytes(wav(beeps(1)))
    (mill.folder / "a.png").write_bytes(file_of(picture()))
    keys = {"score": {"continuation": " mill"}, "choose": {"choices": ["mill", "river"]}}.get(task, {})
    keys |= {"image_column": "image"} if family.startswith("image") and task in ("classify", "embed") else {}
    rows = [{"prompt": f"[MASK] {text}", "image": "a.png", "audio": "a.wav"} for text in TEXTS[:3]]
    return {"rows": rows, "task": {"kind": task, **keys}, "model": MODEL} | sections


@pytest.mark.parametrize("family", slow_except(["encoder", "image encoder"], SUPPORT))
def test_the_table_in_the_docs_is_true(mill, family):
    page = (Path(__file__).parents[3] / "docs/models.md").read_text()
    tasks, cells = (
        re.findall(r"\| ([^|]*?) ?(?=\|)", re.search(rf"^\| {start} \|.*", page, re.M)[0])[2:]
        for start in ("family", family)
    )
    assert [task.strip("`") for task in tasks] == list(TASKS)
    for task, cell in zip(TASKS, cells, strict=True):
        for backend in ("torch", "jax"):
            job = job_for(mill, family, task, hardware={"backend": backend})
            if backend in cell.lower():
                assert mill.run(**job).result.rows_failed == 0
            else:
                with pytest.raises(JobError, match=r"It fits: |Use backend torch|takes images"):
                    mill.run(**job)


def test_classify_on_a_chat_model_suggests_choose(mill):
    with pytest.raises(JobError, match=r"It fits: generate, score, choose, embed\. To classify with it, use choose"):
        mill.run(["a"], task=CLASSIFY)


def test_a_head_that_would_be_random_is_refused(mill):
    saved(mill.folder / "model", "BertModel")
    config = mill.folder / "model/config.json"
    config.write_text(config.read_text().replace("BertModel", "BertForSequenceClassification"))
    with pytest.raises(JobError, match=r"they would be random.*or task.kind embed"):
        mill.run(["a"], model=MODEL, task=CLASSIFY)
    assert mill.run(["a"], model=MODEL, task={"kind": "embed"}).result.ok


@pytest.mark.parametrize("dtype", slow_except(["float32"], ["float32", "bfloat16", "float16"]))
@pytest.mark.parametrize("family", [family for family in SUPPORT if family != "speech"])
def test_crosscheck_passes_for_every_family_and_type(mill, family, dtype):
    job = job_for(mill, family, SUPPORT[family]["torch"][0], model=MODEL | {"dtype": dtype})
    report = crosscheck(load_job(mill.job(out="out", **job)), 3)
    assert report["ok"] and report["values"] > 1
    assert (report["atol"] > 1e-3) == (dtype != "float32")
    assert not (mill.folder / "out").exists()


@pytest.mark.slow
def test_crosscheck_on_a_jax_mesh(mill):
    assert crosscheck(load_job(mill.job(TEXTS, hardware={"backend": "jax", "tensor_parallel": 2})), 3)["ok"]


@pytest.mark.parametrize(("family", "task"), [("causal", "generate"), ("causal", "choose"), ("encoder", "embed")])
def test_a_wrong_weight_fails_the_crosscheck(mill, monkeypatch, family, task, log):
    from rowmill.runner.cli import main

    pack, calls = PackedMatrix.pack, iter(range(99))

    def pack_one_wrongly(weight, *rest):
        weight = weight.copy()
        weight[3, 5] += 3 * (next(calls) == 2)
        return pack(weight, *rest)

    monkeypatch.setattr(PackedMatrix, "pack", pack_one_wrongly)
    assert main(["crosscheck", str(mill.job(**job_for(mill, family, task)))]) == 1


def test_an_empty_input_still_has_the_embeddings_size(mill):
    (mill.folder / "empty.csv").write_text("prompt\n")
    kind = mill.run(input={"uri": "empty.csv"}, task=EMBED).table.schema.field("out_embedding").type
    assert (kind.value_type, kind.list_size) == (pa.float32(), 48)
