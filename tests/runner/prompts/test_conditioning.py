import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from rowmill.runner import encode_codes, encode_vector
from rowmill.schemas import JobError
from tests.support.models import load_reference, tokenizer_of
from tests.support.texts import BOS

TEXT = "the old mill " * 7 + "<s> turns the slow wheel " * 5
GENERATOR = np.random.default_rng(0)
VECTORS = GENERATOR.normal(size=(2, 48)).astype(np.float16).astype(float).tolist()
CODES = GENERATOR.integers(0, 9, (2, 11, 20)).tolist()
COLUMNS = {"placeholder": "<s>", "vector_column": "v", "codes_column": "c", "codebooks": "books.safetensors"}


@pytest.fixture
def tables(mill):
    found = torch.tensor(np.random.default_rng(1).normal(0, 0.1, (11, 9, 48)), dtype=torch.float32)
    save_file(
        {f"emb_code.{index}.weight": table.clone() for index, table in enumerate(found)},
        mill.folder / "books.safetensors",
    )
    return found


@torch.no_grad()
def by_hand(mill, tables, vector, codes, following):
    """The log-probabilities after the conditioned prompt and after each following token but the last."""
    model, ids = load_reference(mill.model), torch.tensor(tokenizer_of(mill.model).encode(TEXT))
    text = model.get_input_embeddings()(ids)
    text[ids == BOS] = torch.nn.functional.normalize(torch.tensor(vector), dim=0, eps=1e-12)
    frames = [sum(table[own] for table, own in zip(tables, codes, strict=True))] if codes else []
    embeds = torch.cat([text, *frames, model.get_input_embeddings()(torch.tensor(following))[:-1]])
    return model(inputs_embeds=embeds[None]).logits[0, -len(following) :].log_softmax(-1)


@pytest.mark.parametrize("hardware", [{}, {"batching": "left_pad"}, {"backend": "jax"}], ids=str)
@pytest.mark.usefixtures("in_float32")
def test_equals_a_forward_pass_on_hand_built_embeddings(mill, tables, hardware):
    cases = [(VECTORS[0], CODES[0]), (VECTORS[1], CODES[0]), (VECTORS[0], CODES[1]), (VECTORS[0], None)]
    rows = [{"prompt": TEXT, "v": vector, "c": codes} for vector, codes in cases]
    run = mill.run(rows, conditioning=COLUMNS, sampling={"logprobs": True}, hardware=hardware)
    assert len(set(run["out_key"])) == 4
    assert hardware.get("batching") or run.result.counters["prefix_hit_tokens"] > 0
    for case, tokens, found in zip(cases, run["out_token_ids"], run["out_token_logprobs"], strict=True):
        best = by_hand(mill, tables, *case, tokens).max(-1)
        assert (tokens, found) == (best.indices.tolist(), pytest.approx(best.values.tolist(), abs=1e-4))


@pytest.mark.usefixtures("in_float32")
def test_packed_strings_and_values_for_the_whole_job(mill, tables):
    task = {"kind": "score", "continuation": " mill"}
    shared = {
        "placeholder": BOS,
        "vector": encode_vector(VECTORS[0]),
        "codes": CODES[0],
        "codebooks": "books.safetensors",
    }
    per_row = [{"prompt": TEXT, "v": VECTORS[0], "c": encode_codes(CODES[0])}]
    first, second = mill.run([TEXT], task=task, conditioning=shared), mill.run(per_row, task=task, conditioning=COLUMNS)
    (token,) = tokenizer_of(mill.model).encode(" mill")
    expected = by_hand(mill, tables, VECTORS[0], CODES[0], [token])[0, token].item()
    assert first["out_logprob"] == second["out_logprob"] == [pytest.approx(expected, abs=1e-4)]


def test_bad_rows_and_bad_jobs(mill, tables):
    good = {"prompt": TEXT, "v": VECTORS[0], "c": CODES[0]}
    changes = [{"v": [1.0]}, {"v": "nonsense"}, {"c": [[9]] * 11}, {"v": None}, {"prompt": "the mill"}]
    run = mill.run([good | change for change in changes], conditioning=COLUMNS)
    assert run.error_codes == ["bad_conditioning"] * 3 + ["null_value", "no_placeholder"]
    with pytest.raises(JobError, match="is not one token"):
        mill.run([good], conditioning=COLUMNS | {"placeholder": "[spk_emb]"})
    with pytest.raises(JobError, match=r"conditioning\.vector: it must be 48 finite numbers"):
        mill.run([good], conditioning={"placeholder": "<s>", "vector": [1, 2]})
