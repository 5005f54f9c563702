"""Images in prompts, against transformers' own processors and models."""

import base64
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

from rowmill.backends.model.decoders.table import WRAPPERS
from rowmill.backends.torch.vision_tower import VisionTower
from rowmill.runner.audit.crosscheck import crosscheck
from rowmill.runner.audit.dry_run import dry_run
from rowmill.runner.audit.verify import verify
from rowmill.schemas import JobError, load_job
from tests.support.agreement import assert_matches
from tests.support.encoders import file_of, picture
from tests.support.marks import slow_except
from tests.support.models import generate_alone, tokenizer_of
from tests.support.texts import prompts
from tests.support.vision_language import (
    NEW_TOKENS,
    PICTURES,
    ROWS,
    SAMPLING,
    chat_of,
    expected_of,
    load_whole,
    model_inputs,
    saved_model,
    with_pictures,
)

pytestmark = pytest.mark.usefixtures("in_float32")

PACKED = [family for family, wrapper in WRAPPERS.items() if wrapper.images]


@pytest.fixture
def run(mill, zoo):
    return with_pictures(mill, zoo)


@pytest.mark.parametrize("family", slow_except(["gemma3", "llava", "qwen2_5_vl"], WRAPPERS))
def test_a_text_job_runs_the_text_model_packed(mill, zoo, family):
    folder, texts = saved_model(zoo.root, family), prompts(3)
    model, tokenizer = load_whole(folder), tokenizer_of(folder)
    finished = mill.run(texts, model={"uri": str(folder)}, prompt={"chat": False}, sampling=SAMPLING)
    assert finished.manifest["engines"] == ["packed"]
    assert_matches(finished, [generate_alone(model, tokenizer.encode(text), NEW_TOKENS) for text in texts], 1e-4)


@pytest.mark.parametrize(
    ("family", "batching"),
    slow_except(
        [("gemma3", "packed"), ("idefics3", "packed"), ("qwen3_vl", "packed"), ("llava", "auto")],
        [
            *((family, "packed") for family in PACKED),
            ("llava", "auto"),
            ("gemma3", "left_pad"),
            ("qwen3_vl", "left_pad"),
        ],
    ),
)
def test_rows_with_no_one_or_two_images(run, zoo, family, batching):
    finished = run(family, hardware={"batching": batching})
    assert finished.manifest["engines"] == ["packed" if batching == "packed" else "left_pad"]
    assert_matches(finished, expected_of(saved_model(zoo.root, family)), 1e-4)


@pytest.mark.parametrize(
    "family", slow_except(["qwen3_vl"], ["idefics3", "gemma3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"])
)
def test_the_same_bits_and_one_encoding_of_each_image(run, monkeypatch, family):
    encoded, encode = [], VisionTower._encode
    monkeypatch.setattr(VisionTower, "_encode", lambda self, pixels: encoded.append(1) or encode(self, pixels))
    variants = [
        {}, {"max_batch_rows": 1}, {"max_batch_tokens": 7, "threads": 3}, {"prefix_sharing": False},
        {"cache_memory": "100KiB"},
    ]  # fmt: skip
    runs = [run(family, sampling={"temperature": 1, "n": 2}, hardware=hardware) for hardware in variants]
    assert len({json.dumps(finished.result.counters) for finished in runs}) == len(runs)
    assert all((finished.table, finished.result.reproducibility) == (runs[0].table, "row") for finished in runs)
    assert len(encoded) == len(runs) * len(PICTURES)


@pytest.mark.parametrize("family", slow_except(["qwen3_vl", "llava"], ["qwen3_vl", "gemma3", "llava"]))
@torch.no_grad()
def test_choose_and_score(run, zoo, family):
    folder, row, choices = saved_model(zoo.root, family), ROWS[3], ["mill", "the old wheel"]
    inputs, expected = model_inputs(folder, *chat_of(row)), []
    for choice in choices:
        ending = torch.tensor([tokenizer_of(folder).encode(choice)])
        longer = {
            "input_ids": ending,
            "attention_mask": ending * 0 + 1,
            "token_type_ids": ending * 0,
            "mm_token_type_ids": ending * 0,
        }
        extended = {
            name: torch.cat([tensor, longer[name]], 1) if name in longer else tensor for name, tensor in inputs.items()
        }
        logprobs = load_whole(folder)(**extended).logits[0, -ending.shape[1] - 1 : -1].log_softmax(-1)
        expected.append(logprobs.gather(1, ending.T).sum().item())
    chosen = run(family, [row], task={"kind": "choose", "choices": choices, "delimiter": ""})
    scored = run(family, [row], task={"kind": "score", "continuation": choices[1]})
    assert [*chosen["out_choice_logprobs"][0], *scored["out_logprob"]] == pytest.approx(
        [*expected, expected[1]], abs=1e-4
    )


@pytest.mark.slow
def test_a_plain_prompt_follows_its_images(run, mill):
    for task in (
        {},
        {"kind": "score", "continuation": " mill"},
        {"kind": "choose", "choices": ["mill", "the old wheel"]},
    ):
        finished = run("qwen3_vl", prompt={"chat": False}, task=task)
        assert finished.result.rows_failed == 0 and crosscheck(load_job(mill.folder / "job.yaml"), 8)["ok"]
        assert finished["out_prompt_tokens"][1] > 15


@pytest.mark.slow
def test_every_way_to_give_an_image_has_the_same_result(run, mill, zoo):
    row = ROWS[0]
    expected, data = run("gemma3", [row])["out_token_logprobs"], (mill.folder / row["image"][0]).read_bytes()
    inline = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    job = {"model": {"uri": str(saved_model(zoo.root, "gemma3"))}, "sampling": SAMPLING}
    for cell in (data, {"bytes": data, "path": "x.png"}, [data], row["image"][0]):
        pq.write_table(pa.Table.from_pylist([row | {"image": cell}]), mill.folder / "rows.parquet")
        finished = mill.run(input={"uri": "rows.parquet"}, prompt={"image_column": "image"}, **job)
        assert finished["out_token_logprobs"] == expected
    parts = [{"type": "image_url", "image_url": {"url": inline}}, {"type": "image", "path": row["image"][0]}]
    chats = [
        {"messages": [{"role": "user", "content": [part, {"type": "text", "text": row["prompt"]}]}]} for part in parts
    ]
    finished = mill.run(chats, **job)
    assert (finished["out_error"], finished["out_token_logprobs"]) == ([None] * 2, expected * 2)
    assert crosscheck(load_job(mill.folder / "job.yaml"), 2)["rows"] == 1
    lines = [
        {
            "custom_id": "a",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": chats[0] | {"model": "m", "temperature": 0, "max_tokens": NEW_TOKENS},
        }
    ]
    assert mill.run(lines, input={"format": "openai_batch"}, **job)["out_token_logprobs"] == expected


@pytest.mark.parametrize("family", ["qwen3_vl", "llava"])
def test_a_bad_image_fails_its_row_alone(run, mill, family):
    (mill.folder / "cut.png").write_bytes(file_of(picture())[:200])
    names = ["cut.png", "absent.png", "/etc/passwd", "data:image/png;base64,!"]
    finished = run(
        family, [*({"prompt": "a", "image": [name]} for name in names), {"prompt": "<image> <boi>", "image": ["0.png"]}]
    )
    assert finished.error_codes == ["bad_image", "missing_image", "image_outside_roots", "bad_image", None]


@pytest.mark.slow
def test_a_replaced_image_is_computed_again_and_verified(run, mill):
    first = run("idefics3", out="out")
    (mill.folder / "1.png").write_bytes(file_of(picture(9)))
    again = run("idefics3", out="out")
    assert again.result.rows_computed == sum("1.png" in (row["image"] or ()) for row in ROWS)
    assert again["out_logprob"] != first["out_logprob"]
    assert verify(str(again.folder), 9, 0, [])["problems"] == []


def test_a_prompt_is_never_cut_within_an_image(run):
    rows = [{"prompt": "stone " * 300, "image": ["0.png"]}]
    for overflow in ("truncate_left", "truncate_right"):
        finished = run("qwen3_vl", rows, prompt={"overflow": overflow})
        assert finished.error_codes == [None] and finished["out_truncated_tokens"][0] > 40


def test_plan_says_why_a_model_is_left_padded(run, mill):
    run("llava", ROWS[:1])
    assert "vision tower of llava" in dry_run(load_job(mill.folder / "job.yaml", ["output.uri=new"]))["left_pad_reason"]


@pytest.mark.parametrize(("family", "tower"), [("gemma3", "vision_tower"), ("qwen3_vl", "visual")])
def test_a_tensor_that_the_tower_leaves_unused_is_refused(run, mill, zoo, family, tower):
    folder = shutil.copytree(saved_model(zoo.root, family), mill.folder / "model")
    tensors = load_file(folder / "model.safetensors")
    name = next(name for name in tensors if tower in name and name.endswith(".weight"))
    save_file(tensors | {f"{name}_offset": torch.ones(1)}, folder / "model.safetensors")
    with pytest.raises(JobError, match="no use for 1 tensors"):
        run(family, model={"uri": str(folder)})


def test_a_text_model_refuses_images(mill):
    with pytest.raises(JobError, match=r"prompt\.image_column: the model takes no images"):
        mill.run(ROWS, prompt={"image_column": "image"})
