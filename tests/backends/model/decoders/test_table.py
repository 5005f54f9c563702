"""No key of a config is ignored: the packed decoder follows it, or leaves the model to transformers' code."""

import inspect
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.model.decoders.architectures import unsupported_reason
from rowmill.backends.model.decoders.table import TABLE, WRAPPERS
from rowmill.backends.model.decoders.weights import Checkpoint
from rowmill.backends.model.tensors import tensors_of
from rowmill.runner.cli import main
from tests import model_reference
from tests.support.agreement import NEW_TOKENS, TINY_PROMPTS, assert_matches, reference, run_rows
from tests.support.marks import slow_except
from tests.support.models import COVERING, DECODERS, load_reference, random_model, settings_of, tokenizer_of

pytestmark = pytest.mark.usefixtures("in_float32")

TOKENS = list(range(5, 50))
# These keys choose a head, a cache or what a call returns.
_NOT_THE_BODY = {"return_dict", "use_cache", "is_encoder_decoder", "add_cross_attention", "output_router_logits"}
_ROTARY_KEYS = {
    "rope_type", "rope_theta", "factor", "partial_rotary_factor", "original_max_position_embeddings",
    "llama_4_scaling_beta", "mrope_section",
}  # fmt: skip


@pytest.mark.parametrize("family", sorted({*TABLE, *WRAPPERS} - {"granitemoehybrid"}))
def test_each_types_default_config_is_packed(family):
    assert unsupported_reason(AutoConfig.for_model(family), "torch") is None


def test_the_manuals_table_is_current():
    assert model_reference.PAGE.read_text() == model_reference.current_page(), "run `make docs`"


def other_values(family):
    """Config changes that flip each boolean and change each float, one at a time."""
    config = AutoConfig.for_model(family, **settings_of(family))
    for key, value in vars(config).items():
        if isinstance(value, bool | float) and key not in _NOT_THE_BODY and hasattr(type(config), key):
            yield {key: not value if isinstance(value, bool) else value / 2 + 0.1}


@pytest.mark.slow
@pytest.mark.parametrize("family", slow_except(COVERING, DECODERS))
@torch.no_grad()
def test_every_switch_and_factor_is_followed(family):
    for change in other_values(family):
        model = random_model(family, **change)
        if unsupported_reason(model.config, "torch"):
            assert change.keys() & {"use_bidirectional_attention"}, change
            continue
        model.set_attn_implementation("eager")
        decoder = PackedDecoder(Checkpoint(model.config, tensors_of(model.state_dict()), "float32"), CpuKernels())
        logits = torch.from_numpy(decoder.forward_single(TOKENS, len(TOKENS)).logits(slice(None)))
        torch.testing.assert_close(
            logits, model(torch.tensor([TOKENS])).logits[0], atol=2e-3, rtol=1e-3, msg=str(change)
        )


def test_a_key_that_a_later_transformers_reads_is_not_ignored(mill, zoo, monkeypatch, capsys, log):
    """To an entry that does not read it, a key is like one that is yet to come."""
    monkeypatch.setitem(TABLE, "granite", replace(TABLE["granite"], attention=lambda config, layer: {}))
    assert main(["plan", str(mill.job(["a"], model={"uri": str(zoo.folder("granite"))}))]) == 0
    printed = capsys.readouterr().out
    assert "left_pad engine (its config sets attention_multiplier" in printed and "\ncost " in printed


@pytest.mark.parametrize("family", TABLE)
def test_transformers_reads_no_key_that_its_config_does_not_declare(family):
    """Jobs notice only declared keys, so a release of transformers that reads another needs a change to the table."""
    config_class = CONFIG_MAPPING[family]
    path = Path(inspect.getfile(config_class))
    source = path.with_name(path.name.replace("configuration", "modeling")).read_text()
    keys = {key for key in re.findall(r"""config(?:\.|, ["'])(\w+)""", source) if not key.endswith("dropout")}
    # The same file holds the model's towers, which have configs of their own.
    classes = [value for value in vars(inspect.getmodule(config_class)).values() if hasattr(value, "attribute_map")]
    declared = {name for cls in classes for name in (*dir(cls), *cls.__dataclass_fields__, *cls.attribute_map)}
    # Qwen3-VL stores a layer's type, and never uses it.
    assert keys - declared <= {"head_dim", "num_labels"} | ({"layer_types"} if family.startswith("qwen3_vl") else set())
    assert ("head_dim" in keys) == TABLE[family].reads_head_dim
    assert ("per_layer_config" in keys) == bool(TABLE[family].per_layer_keys)
    assert set(re.findall(r"""rope_parameters(?:\[|\.get\()["'](\w+)""", source)) <= _ROTARY_KEYS


def test_a_key_that_no_code_reads_does_not_matter():
    config = AutoConfig.for_model("llama", is_llama_config=True, sliding_window=9, pretraining_tp=2)
    assert unsupported_reason(config, "torch") is None


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ("granitemoehybrid", {"num_local_experts": 4}, "experts"),
        ("qwen2_5_vl_text", {"rope_parameters": {"mrope_section": [2, 2, 1]}}, "mrope_section has 5 frequencies"),
        ("llama", {"is_causal": False}, "both ways"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("llama", {"per_layer_config": {1: {"intermediate_size": 8}}}, "per_layer_config.intermediate_size"),
    ],
)
def test_what_the_decoder_lacks_is_named(family, changes, cause):
    assert cause in unsupported_reason(AutoConfig.for_model(family, **settings_of(family, **changes)), "torch")


@pytest.mark.parametrize(
    "hardware", slow_except([{}], [{}, {"max_batch_tokens": 7, "cache_memory": "60KiB"}, {"backend": "jax"}]), ids=str
)
@torch.no_grad()
def test_a_row_that_passes_longropes_threshold_is_read_anew_with_the_long_frequencies(mill, zoo, hardware):
    scaling = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 4.0, 9.0]}
    texts = [*TINY_PROMPTS, *("stone " * count for count in (30, 35, 38, 39))]
    folder, expected = zoo.folder("phi3", rope_parameters=scaling, original_max_position_embeddings=40), []
    model, rows = load_reference(folder), [tokenizer_of(folder).encode(text) for text in texts]
    assert any(len(row) < 40 < len(row) + NEW_TOKENS for row in rows)
    for row in rows:
        tokens, logprobs = [], []
        while len(tokens) < NEW_TOKENS and 1 not in tokens:
            best = model(torch.tensor([row + tokens])).logits[0, -1].log_softmax(-1).max(0)
            tokens, logprobs = [*tokens, best.indices.item()], [*logprobs, best.values.item()]
        expected.append((tokens, logprobs))
    run = run_rows(mill, folder, texts, **hardware)
    assert "left_pad" not in run.manifest["engines"]
    assert_matches(run, expected, 1e-4)


@pytest.mark.slow
def test_a_short_context_without_longrope_as_phi_4_has_it(mill, zoo):
    folder = zoo.folder("phi3", original_max_position_embeddings=256, sliding_window=None)
    assert_matches(run_rows(mill, folder, batching="packed"), reference(folder, TINY_PROMPTS), 1e-4)
