"""Runs rows together, and compares them with what transformers gives for each row alone."""

from functools import cache

import pytest

from rowmill.backends.model.decoders.architectures import ACTIVATIONS, ROTARY_TYPES
from tests.support.models import generate_alone, load_reference, tokenizer_of
from tests.support.texts import prompts

NEW_TOKENS = 12
TINY_PROMPTS = ("the mill", *prompts(6))
REAL_PROMPTS = (
    "Rivers flow",
    "The old mill by the river had ground the valley's grain for two hundred years, until one morning the",
    "The old mill by the river had ground the valley's grain for two hundred years, and every child knew",
    "def area(radius):\n    ",
)
ROTARY = {
    "default": {},
    "linear": {"factor": 2.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    "yarn": {"factor": 8.0, "original_max_position_embeddings": 32},
}
CONFIG_FEATURES = [
    *(("llama", {"hidden_act": name}) for name in ACTIVATIONS),
    *(("llama", {"rope_parameters": {"rope_type": name, **ROTARY[name]}}) for name in ROTARY_TYPES),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 1}),
    ("llama", {"head_dim": 80}),
    ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt2", {"scale_attn_weights": False}),
    ("qwen3", {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 0}),
]


@cache
def reference(model, texts):
    loaded, tokenizer = load_reference(model), tokenizer_of(model)
    return [generate_alone(loaded, tokenizer.encode(text), NEW_TOKENS) for text in texts]


def assert_matches(run, expected, tolerance=1e-3):
    assert run["out_token_ids"] == [tokens for tokens, _ in expected]
    for actual, (_, logprobs) in zip(run["out_token_logprobs"], expected, strict=True):
        assert actual == pytest.approx(logprobs, abs=tolerance)


def run_rows(mill, model, texts=TINY_PROMPTS, adapter=None, **hardware):
    return mill.run(
        texts,
        model={"uri": str(model), "adapter": adapter},
        prompt={"chat": False},
        sampling={"max_new_tokens": NEW_TOKENS, "logprobs": True},
        hardware=hardware,
    )
