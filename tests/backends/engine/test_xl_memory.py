import json
import random
from functools import partial

import pytest
import torch
from safetensors.torch import save_model
from x_transformers import Decoder, TransformerWrapper, XLAutoregressiveWrapper

from rowmill.backends.torch.segments import SegmentModel
from rowmill.schemas import JobError
from tests.support.marks import slow
from tests.support.models import load_reference
from tests.support.segment_loops import greedy_after, key_value_loop, logprobs, mems_loop, reencoding_loop
from tests.support.texts import BOS, VOCABULARY, byte_level_tokenizer, prompts
from tests.support.twin import use_torch_twin

pytestmark = pytest.mark.usefixtures("in_float32")

IDS = {"tokens_column": "ids"}
SCORE = {"task": {"kind": "score"}, "sampling": {"logprobs": True}}


def id_rows(*lengths):
    generator = random.Random(0)
    stem = [BOS, *(generator.randrange(2, VOCABULARY) for _ in range(17))]
    return [{"ids": [*stem, *(generator.randrange(2, VOCABULARY) for _ in range(n))][:n]} for n in lengths]


def window(segment, memory, sinks):
    return {"segment_length": segment, "memory_length": memory, "sinks": sinks}


def assert_follows(mill, loop, new_tokens=26, **settings):
    """Scores and greedy tokens, batched and alone."""
    documents, starts = id_rows(2, 9, 17, 41, 70), id_rows(1, 8, 24, 37)
    scores = [pytest.approx(logprobs(loop, row["ids"]), abs=1e-3) for row in documents]
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True}
    for rows in (1, 64):
        shared = settings | {"prompt": IDS, "hardware": {"max_batch_rows": rows}}
        assert mill.run(documents, **SCORE, **shared)["out_token_logprobs"] == scores
        for row, tokens in zip(starts, mill.run(starts, sampling=sampling, **shared)["out_token_ids"], strict=True):
            assert len(tokens) == new_tokens and tokens == greedy_after(loop, row["ids"], tokens)


@pytest.mark.parametrize("sizes", [(8, 12, 3), *map(slow, [(8, 16, 0), (7, 0, 0), (1, 5, 2), (18, 3, 17)])], ids=str)
@pytest.mark.parametrize(("family", "loop"), [("llama", key_value_loop), ("gpt2", reencoding_loop)])
def test_pretrained_forms(mill, zoo, family, loop, sizes):
    model = zoo.folder(family, max_position_embeddings=40)
    reference = partial(loop, load_reference(model), segment=sizes[0], memory=sizes[1], sinks=sizes[2])
    assert_follows(mill, reference, 6 if sizes[0] == 1 else 26, model={"uri": str(model)}, xl_memory=window(*sizes))


@pytest.mark.parametrize(("family", "twin"), [("gpt_neox", False), slow("qwen3", False), slow("gpt_neox", True)])
def test_partial_rotation_head_norms_and_the_torch_twin(mill, zoo, monkeypatch, family, twin):
    if twin:
        use_torch_twin(monkeypatch)
    reference = partial(key_value_loop, load_reference(zoo.folder(family)), segment=8, memory=12, sinks=3)
    assert_follows(mill, reference, model={"uri": str(zoo.folder(family))}, xl_memory=window(8, 12, 3))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_memory_as_long_as_the_text_is_full_attention(mill, zoo, family):
    settings = SCORE | {"prompt": IDS, "model": {"uri": str(zoo.folder(family))}}
    full, long, short = (
        mill.run(id_rows(100), xl_memory=memory, **settings)["out_token_logprobs"]
        for memory in (None, window(8, 100, 4), window(8, 50, 4))
    )
    assert full == long != short


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", slow("gpt2")])
def test_the_same_bits_with_samples_and_a_tight_cache(mill, zoo, family):
    sampling = {"max_new_tokens": 40, "temperature": 1, "n": 3}
    settings = {"prompt": IDS, "model": {"uri": str(zoo.folder(family))}, "xl_memory": window(16, 20, 2)}
    first, *others = (
        mill.run(id_rows(5, 31, 32, 33, 48, 90), sampling=sampling, hardware=hardware, **settings)
        for hardware in (
            {},
            {"max_batch_rows": 1},
            {"max_batch_tokens": 5, "threads": 3},
            {"cache_memory": "110KiB" if family == "gpt2" else "45KiB"},
        )
    )
    assert others[-1].result.counters["preemptions"] > 0
    assert all(run.table == first.table for run in others)
    assert first.result.reproducibility == "row"


@pytest.mark.parametrize("family", ["llama", slow("gpt2")])
def test_ten_times_the_document_needs_no_more_blocks(mill, zoo, family):
    settings = SCORE | {"prompt": IDS, "model": {"uri": str(zoo.folder(family))}, "xl_memory": window(32, 64, 4)}
    short, long = (mill.run(id_rows(length), **settings).result.counters for length in (1000, 10_000))
    assert short["peak_live_blocks"] == long["peak_live_blocks"] == 7
    assert long["tokens_computed"] < 11 * short["tokens_computed"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"xl_memory": {"segment_length": 8}}, "xl_memory.memory_length"),
        ({"xl_memory": window(128, 128, 4)}, "come to 260 tokens"),
        ({"xl_memory": window(8, 8, 0), "hardware": {"batching": "left_pad"}}, "needs the packed engine"),
    ],
)
def test_refusals(mill, settings, message):
    with pytest.raises(JobError, match=message):
        mill.run(["a"], **settings)


def saved_network(folder, layers, **wrapper):
    config = {"num_tokens": VOCABULARY, "max_seq_len": 8, "max_mem_len": 12, **wrapper}
    config["attn_layers"] = {"dim": 32, "depth": 2, "heads": 2, **layers}
    torch.manual_seed(0)
    network = TransformerWrapper(**config | {"attn_layers": Decoder(**config["attn_layers"])}).eval()
    for weight in network.parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, 1.5 / weight.shape[-1] ** 0.5)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_model(network, folder / "model.safetensors")
    return network


@pytest.mark.parametrize(
    ("layers", "wrapper", "token_by_token"),
    [
        ({"rotary_pos_emb": True}, {}, True),
        slow({"rel_pos_bias": True}, {"use_abs_pos_emb": False, "tie_embedding": True}, True),
        slow({}, {}, False),
        slow({"rotary_pos_emb": True}, {"shift_mem_down": 1}, False),
        slow({"rotary_pos_emb": True, "shift_tokens": 1}, {"max_mem_len": 0}, False),
    ],
    ids=str,
)
def test_x_transformers(mill, monkeypatch, layers, wrapper, token_by_token):
    network, probe, found = saved_network(mill.folder / "xl", layers, **wrapper), SegmentModel._probe, set()
    monkeypatch.setattr(SegmentModel, "_probe", lambda self: found.add(result := probe(self)) or result)
    assert_follows(mill, partial(mems_loop, network), model={"uri": "xl"})
    assert found == {token_by_token}


def test_x_transformers_score_is_the_wrappers_loss(mill):
    network, rows = saved_network(mill.folder / "xl", {"rotary_pos_emb": True}), id_rows(38)
    run = mill.run(rows, model={"uri": "xl"}, prompt=IDS, task={"kind": "score"})
    loss = XLAutoregressiveWrapper(network)(torch.tensor([rows[0]["ids"]])).item()
    assert -run["out_logprob"][0] / run["out_scored_tokens"][0] == pytest.approx(loss, abs=1e-4)


def test_x_transformers_with_a_tokenizer_and_samples(mill):
    network, tokenizer = saved_network(mill.folder / "xl", {"rotary_pos_emb": True}), byte_level_tokenizer()
    tokenizer.save_pretrained(mill.folder / "xl")
    run = mill.run(prompts(3), model={"uri": "xl"}, sampling={"n": 3, "temperature": 1, "max_new_tokens": 20})
    for row in run.table.to_pylist():
        tokens = row["out_token_ids"]
        expected = logprobs(partial(mems_loop, network), tokenizer.encode(row["prompt"]) + tokens)[-len(tokens) :]
        assert row["out_logprob"] == pytest.approx(sum(expected), abs=1e-3)
