"""Rows run together must give what transformers gives for each row alone."""

from itertools import product

import pytest

from rowmill.schemas import JobError
from tests.support.agreement import (
    CONFIG_FEATURES,
    NEW_TOKENS,
    REAL_PROMPTS,
    TINY_PROMPTS,
    assert_matches,
    reference,
    run_rows,
)
from tests.support.marks import slow_except
from tests.support.models import (
    COVERING,
    DECODERS,
    GPT2,
    PYTHIA,
    SMOLLM2,
    generate_alone,
    load_reference,
    tokenizer_of,
    with_lora,
)
from tests.support.twin import use_torch_twin

pytestmark = pytest.mark.usefixtures("in_float32")


@pytest.mark.slow
@pytest.mark.parametrize("batching", slow_except(["packed"], ["packed", "left_pad"]))
@pytest.mark.parametrize("model", slow_except([PYTHIA], [SMOLLM2, GPT2, PYTHIA]))
def test_real_models(mill, model, batching):
    run = run_rows(mill, model, REAL_PROMPTS, batching=batching, threads=2)
    # Pythia's attention scores are so large that float32 itself is off by thousandths.
    assert_matches(run, reference(model, REAL_PROMPTS), 2e-2 if model == PYTHIA else 1e-3)
    assert run.result.reproducibility == {"packed": "row", "left_pad": "batch"}[batching]


PATHS = ["packed", "twin", "left_pad"]


@pytest.mark.parametrize(
    ("family", "path"),
    slow_except(list(product(COVERING, PATHS)), product(DECODERS, PATHS)),
)
def test_packed_families_past_their_window(mill, zoo, monkeypatch, family, path):
    if path == "twin":
        use_torch_twin(monkeypatch)
    model = zoo.folder(family)
    limits = {"batching": "left_pad"} if path == "left_pad" else {"max_batch_tokens": 24}
    run = run_rows(mill, model, **limits)
    assert run.manifest["engines"] == ["left_pad" if path == "left_pad" else "packed"]
    assert max(run["out_prompt_tokens"]) > 40
    assert_matches(run, reference(model, TINY_PROMPTS), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    slow_except(
        [case for case in CONFIG_FEATURES if case[1].keys() & {"rope_parameters", "mlp_bias"}],
        [*CONFIG_FEATURES, ("qwen3_next", {"mlp_only_layers": [], "decoder_sparse_step": 3})],
    ),
    ids=str,
)
def test_packed_config_features(mill, zoo, family, changes):
    model = zoo.folder(family, **changes)
    assert_matches(run_rows(mill, model, batching="packed"), reference(model, TINY_PROMPTS))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in ("opt", "bloom", "mamba", "bart")),
        ("llama", {"hidden_act": "tanh"}),
    ],
    ids=str,
)
def test_other_causal_models_are_left_padded(mill, zoo, family, changes):
    model = zoo.folder(family, **changes)
    run = run_rows(mill, model)
    assert run.manifest["engines"] == ["left_pad"]
    assert_matches(run, reference(model, TINY_PROMPTS))
    with pytest.raises(JobError, match=r"hardware\.batching: this model cannot be packed"):
        run_rows(mill, model, batching="packed")


@pytest.mark.parametrize(
    "changes",
    [
        {"max_position_embeddings": 40, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
        {
            "rope_parameters": {
                "rope_type": "longrope",
                "factor": 4.0,
                "short_factor": [1.0] * 6,
                "long_factor": [4.0] * 6,
                "original_max_position_embeddings": 40,
            }
        },
    ],
    ids=["dynamic", "longrope"],
)
def test_a_long_row_does_not_change_its_neighbours_rotary_frequencies(mill, zoo, changes):
    model = zoo.folder("llama", **changes)
    tokenizer = tokenizer_of(model)
    # A fresh model for each row: transformers keeps the frequencies of the last long one.
    expected = [generate_alone(load_reference(model), tokenizer.encode(text), NEW_TOKENS) for text in TINY_PROMPTS]
    assert_matches(run_rows(mill, model), expected)


@pytest.mark.parametrize("batching", ["packed", "left_pad"])
def test_lora_adapter(mill, zoo, batching):
    adapted = with_lora(mill.model, mill.folder / "adapter")
    expected = [generate_alone(adapted, tokenizer_of(mill.model).encode(text), NEW_TOKENS) for text in TINY_PROMPTS]
    assert [tokens for tokens, _ in expected] != [tokens for tokens, _ in reference(mill.model, TINY_PROMPTS)]
    assert_matches(run_rows(mill, mill.model, adapter="adapter", batching=batching), expected)
    with pytest.raises(JobError, match=r"model\.adapter: cannot merge it"):
        run_rows(mill, zoo.folder("gpt2"), adapter="adapter")


@pytest.mark.slow
@pytest.mark.parametrize("batching", ["packed", "left_pad"])
def test_repetition_penalty_counts_no_padding(mill, batching):
    loaded, tokenizer = load_reference(mill.model), tokenizer_of(mill.model)
    expected = [generate_alone(loaded, tokenizer.encode(text), 40, repetition_penalty=3.0)[0] for text in TINY_PROMPTS]
    # Padding is id 0 here and EOS in transformers, so a row that produces one shows that it was not penalised.
    assert {0, 1} & {token for tokens in expected for token in tokens}
    run = mill.run(
        TINY_PROMPTS, sampling={"max_new_tokens": 40, "repetition_penalty": 3.0}, hardware={"batching": batching}
    )
    assert run["out_token_ids"] == expected


@pytest.mark.parametrize("batching", ["auto", "packed"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.usefixtures("half_types_stay")
def test_half_precision_stays_near_float32(mill, dtype, batching):
    run = mill.run(
        TINY_PROMPTS, model={"dtype": dtype}, sampling={"max_new_tokens": 1}, hardware={"batching": batching}
    )
    exact = [logprobs[0] for _, logprobs in reference(mill.model, TINY_PROMPTS)]
    assert run["out_logprob"] == pytest.approx(exact, abs=0.25)
    assert run["out_logprob"] != pytest.approx(exact, abs=1e-5)
    assert run.result.reproducibility == "batch"
