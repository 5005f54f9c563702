"""The table of models: the decoders that rowmill's own kernels run, on torch and on JAX.

It is an allow-list. Each entry is tested against transformers, with prompts longer than its sliding window. Every other
model runs left-padded, through transformers' code.
"""

from dataclasses import replace
from typing import Any

from rowmill.backends.model.decoders.entry import Changes, Entry, Layout, Wrapper
from rowmill.backends.model.decoders.rotary import mrope_sections
from rowmill.backends.model.decoders.shapes import ATTENTION, MLP, QKV, ExpertShape, RecurrentShape

_NORMS = ("attention_norm", "mlp_norm", "final_norm")
_TORCH = ("torch",)

_LLAMA = Layout({
    "embedding": "embed_tokens", "final_norm": "norm", "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj", "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm", "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj",
})  # fmt: skip
_HEAD_NORMS: Changes = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_POST_NORMS: Changes = {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
_EXPERTS: Changes = {"router": "mlp.gate", "experts_in": "mlp.experts", "experts_out": "mlp.experts"}
_QWEN3 = _LLAMA.but(_HEAD_NORMS)
_OLMO = _QWEN3.but({"attention_norm": None, "mlp_norm": None, **_POST_NORMS})
_GEMMA = _LLAMA.but({"mlp_norm": "pre_feedforward_layernorm", **_POST_NORMS}, offset_norms=True)
_GEMMA4 = _GEMMA.but(_HEAD_NORMS | {"layer_scale": "layer_scalar"}, offset_norms=False)
_QWEN3_5 = _QWEN3.but({
    "attention_gate": "self_attn.q_proj", "recurrent_in": "linear_attn.in_proj_qkv",
    "convolution": "linear_attn.conv1d", "write_rate": "linear_attn.in_proj_b", "decay_rate": "linear_attn.in_proj_a",
    "decay_scale": "linear_attn.A_log", "decay_bias": "linear_attn.dt_bias", "recurrent_norm": "linear_attn.norm",
    "recurrent_gate": "linear_attn.in_proj_z", "recurrent_out": "linear_attn.out_proj",
}, by_head=True, offset_norms=True)  # fmt: skip
_QWEN3_5_MOE = _QWEN3_5.but(_EXPERTS | {
    "shared_router": "mlp.shared_expert_gate", "shared_gate": "mlp.shared_expert.gate_proj",
    "shared_up": "mlp.shared_expert.up_proj", "shared_down": "mlp.shared_expert.down_proj",
})  # fmt: skip


def _attention_biases(config: Any) -> tuple[str, ...]:
    return (*ATTENTION, "attention_gate") * config.attention_bias


def _all_biases(config: Any) -> tuple[str, ...]:
    return _attention_biases(config) + MLP * config.mlp_bias


def _one_window(config: Any, layer: int) -> Changes:
    return {"window": config.sliding_window}


def _typed_window(config: Any, layer: int) -> Changes:
    window = _one_window(config, layer)  # Read even if no layer slides, so that the key counts as known.
    return window if config.layer_types[layer] == "sliding_attention" else {}


def _partly_rotated(config: Any, layer: int) -> Changes:
    return {"rotated": int(config.head_size * config.rope_parameters.get("partial_rotary_factor", 1))}


def _gemma(config: Any) -> Changes:
    return {"embedding_scale": config.hidden_size**0.5, "logit_cap": config.final_logit_softcapping}


def _gemma_attention(config: Any, layer: int) -> Changes:
    return _typed_window(config, layer) | {"scale": config.query_pre_attn_scalar**-0.5}


def _gemma4_attention(config: Any, layer: int) -> Changes:
    kinds, first_shared = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    return _typed_window(config, layer) | {
        "scale": 1.0,
        "norms_values": True,
        "value_is_key": config.attention_k_eq_v and kinds[layer] == "full_attention",
        "source": None
        if layer < first_shared
        else max(index for index in range(first_shared) if kinds[index] == kinds[layer]),
    }


def _gemma4_layer(config: Any, layer: int) -> Changes:
    doubled = config.use_double_wide_mlp and layer >= config.num_hidden_layers - config.num_kv_shared_layers
    sizes = map(config.setting, ("num_experts", "top_k_experts", "moe_intermediate_size"))
    experts = ExpertShape(*sizes)
    return {
        "mlp_width": config.intermediate_size * (1 + doubled),
        "experts": experts if config.setting("enable_moe_block") else None,
    }


def _gemma4_unsupported_reason(config: Any) -> str | None:
    rows = config.setting("vocab_size_per_layer_input")
    fits = not config.setting("hidden_size_per_layer_input") or rows == config.vocab_size
    return None if fits else "its layers embed only part of the vocabulary"


def _phi3(config: Any) -> Changes:
    short = config.original_max_position_embeddings  # Read even without LongRoPE, since Phi-4 sets it too.
    return {"long_above": short} if config.rope_parameters["rope_type"] == "longrope" else {}


def _granite(config: Any) -> Changes:
    scales = dict.fromkeys(["embedding_scale", "given_scale"], config.embedding_multiplier)
    return scales | {"residual_scale": config.residual_multiplier, "logit_scale": 1 / config.logits_scaling}


def _granite_unsupported_reason(config: Any) -> str | None:
    if "linear_attention" in config.layer_types:
        return "it has Mamba layers"
    count, chosen = config.num_local_experts, config.num_experts_per_tok
    return f"Granite's experts, {chosen} of {count}, are not built in" if count else None


def _ministral3_attention(config: Any, layer: int) -> Changes:
    growth = tuple(config.rope_parameters[key] for key in ("llama_4_scaling_beta", "original_max_position_embeddings"))
    return _one_window(config, layer) | {"growth": growth}


def _only_experts(config: Any, width: int, **changes: Any) -> Changes:
    return {"mlp_width": 0, "experts": ExpertShape(config.num_experts, config.num_experts_per_tok, width, **changes)}


def _qwen2_5_vl_attention(config: Any, layer: int) -> Changes:
    window = _typed_window(config, layer)
    return window if config.use_sliding_window else {}


def _qwen2_5_vl_unsupported_reason(config: Any) -> str | None:
    covered, frequencies = sum(mrope_sections(config)), config.head_size // 2
    return None if covered == frequencies else f"its mrope_section has {covered} frequencies, and a head {frequencies}"


def _unless_dense(config: Any, layer: int, sparse: Changes) -> Changes:
    is_dense = [layer in config.mlp_only_layers, (layer + 1) % config.decoder_sparse_step, not config.num_experts]
    return {} if any(is_dense) else sparse


def _qwen3_experts(config: Any) -> Changes:
    return _only_experts(config, config.moe_intermediate_size, weighting="chosen" if config.norm_topk_prob else "all")


def _shared_expert(config: Any) -> Changes:
    return {"shared": ExpertShape(1, 1, config.shared_expert_intermediate_size, "sigmoid")}


def _qwen3_5_layer(config: Any, layer: int) -> Changes:
    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    mixer = RecurrentShape(*(getattr(config, f"linear_{key}") for key in keys))
    return {"mixer": mixer} if config.layer_types[layer] == "linear_attention" else {}


def _qwen3_5_moe_layer(config: Any, layer: int) -> Changes:
    return _qwen3_5_layer(config, layer) | _only_experts(config, config.moe_intermediate_size) | _shared_expert(config)


def _qwen3_next_layer(config: Any, layer: int) -> Changes:
    return _qwen3_5_layer(config, layer) | _unless_dense(config, layer, _qwen3_experts(config) | _shared_expert(config))


def _qwen3_5_unsupported_reason(config: Any) -> str | None:
    if "full_attention" not in config.layer_types:
        return "it has no attention layer"
    return (
        None if config.hidden_act == "silu" else f"the activation {config.hidden_act} is not built into its recurrence"
    )


_GEMMA4_ENTRY = Entry(
    "Gemma 4", _GEMMA4, _attention_biases, model=_gemma, attention=_gemma4_attention, layer=_gemma4_layer,
    unsupported_reason=_gemma4_unsupported_reason, rotary_types=("proportional",),
    per_layer_keys=("head_dim", "num_key_value_heads"), backends=_TORCH,
)  # fmt: skip
_QWEN3_5_ENTRY = Entry(
    "Qwen3.5", _QWEN3_5, _attention_biases, attention=_partly_rotated, layer=_qwen3_5_layer,
    unsupported_reason=_qwen3_5_unsupported_reason, backends=_TORCH,
)  # fmt: skip
TABLE = {
    "gemma2": Entry(
        "Gemma 2", _GEMMA, _attention_biases, model=_gemma,
        attention=lambda config, layer: _gemma_attention(config, layer) | {"cap": config.attn_logit_softcapping},
    ),
    "gemma3_text": Entry(
        "Gemma 3", _GEMMA.but(_HEAD_NORMS), _attention_biases, model=_gemma, attention=_gemma_attention
    ),
    "gemma4_text": replace(
        _GEMMA4_ENTRY,
        layout=_GEMMA4.but({
            "layer_embedding": "embed_tokens_per_layer", "layer_projection": "per_layer_model_projection",
            "layer_input_norm": "per_layer_projection_norm", "layer_gate": "per_layer_input_gate",
            "layer_out": "per_layer_projection", "layer_post_norm": "post_per_layer_input_norm",
            "router": "router.proj", "router_norm": "router.scale", "expert_scales": "router.per_expert_scale",
            "experts_in": "experts", "experts_out": "experts", "experts_norm": "pre_feedforward_layernorm_2",
            "dense_post_norm": "post_feedforward_layernorm_1", "experts_post_norm": "post_feedforward_layernorm_2",
        }),
        model=lambda config: _gemma(config) | {"layer_input": config.hidden_size_per_layer_input},
    ),
    "gemma4_unified_text": _GEMMA4_ENTRY,
    "gpt2": Entry(
        "GPT-2",
        Layout({
            "embedding": "wte", "positions": "wpe", "final_norm": "ln_f", "attention_norm": "ln_1",
            **dict.fromkeys(QKV, "attn.c_attn"), "out": "attn.c_proj", "mlp_norm": "ln_2", "up": "mlp.c_fc",
            "down": "mlp.c_proj",
        }, "h", transposed=True),
        biases=lambda config: ATTENTION + MLP + _NORMS,
        model=lambda config: {"positions": config.max_position_embeddings},
        attention=lambda config, layer: {
            "rotated": 0,
            "scale": (config.head_size**-0.5 if config.scale_attn_weights else 1.0)
            / (layer + 1 if config.scale_attn_by_inverse_layer_idx else 1),
        },
        reads_head_dim=False,
    ),
    "gpt_neox": Entry(
        "GPT-NeoX, Pythia",
        Layout({
            "embedding": "embed_in", "final_norm": "final_layer_norm", "attention_norm": "input_layernorm",
            **dict.fromkeys(QKV, "attention.query_key_value"), "out": "attention.dense",
            "mlp_norm": "post_attention_layernorm", "up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h",
        }, by_head=True, spellings={"embed_out.": "lm_head."}),
        biases=lambda config: _attention_biases(config) + MLP + _NORMS,
        model=lambda config: {"parallel_residual": config.use_parallel_residual},
        attention=_partly_rotated,
    ),
    "gpt_oss": Entry(
        "gpt-oss",
        _LLAMA.but(_EXPERTS | {"router": "mlp.router", "sinks": "self_attn.sinks"}, interleaved_experts=True),
        biases=lambda config: (*_attention_biases(config), *_EXPERTS),
        attention=_typed_window,
        layer=lambda config, layer: _only_experts(
            config, config.intermediate_size, clamp=(config.swiglu_alpha, config.swiglu_limit)
        ),
        backends=_TORCH,
    ),
    "gptj": Entry(
        "GPT-J",
        Layout({
            "embedding": "wte", "final_norm": "ln_f", "attention_norm": "ln_1", "query": "attn.q_proj",
            "key": "attn.k_proj", "value": "attn.v_proj", "out": "attn.out_proj", "up": "mlp.fc_in",
            "down": "mlp.fc_out",
        }, "h", interleaved_rotary=True),
        biases=lambda config: (*MLP, *_NORMS, "head"),
        model=lambda config: {"parallel_residual": True},
        attention=lambda config, layer: {"rotated": config.rotary_dim or config.head_size},
        reads_head_dim=False,
    ),
    "granite": Entry(
        "Granite", _LLAMA, _all_biases, model=_granite,
        attention=lambda config, layer: {"scale": config.attention_multiplier},
    ),
    "granitemoehybrid": Entry(
        "Granite 4, without Mamba layers or experts",
        _LLAMA.but({**dict.fromkeys(["gate", "up"], "shared_mlp.input_linear"), "down": "shared_mlp.output_linear"}),
        _attention_biases,
        model=_granite,
        attention=lambda config, layer: {
            "scale": config.attention_multiplier,
            "rotated": config.head_size * (config.position_embedding_type == "rope"),
        },
        layer=lambda config, layer: {"mlp_width": config.shared_intermediate_size},
        unsupported_reason=_granite_unsupported_reason,
    ),
    "llama": Entry("Llama, SmolLM2", _LLAMA, _all_biases),
    "ministral": Entry("Ministral", _LLAMA, attention=_typed_window),
    "ministral3": Entry("Ministral 3", _LLAMA, attention=_ministral3_attention),
    "mistral": Entry("Mistral", _LLAMA, attention=_one_window),
    "mixtral": Entry(
        "Mixtral",
        _LLAMA.but(_EXPERTS, spellings={
            ".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj.",
        }),
        attention=_one_window,
        layer=lambda config, layer: _only_experts(config, config.intermediate_size),
        backends=_TORCH,
    ),
    "olmo2": Entry("OLMo 2", _OLMO, _attention_biases, attention=lambda config, layer: {"wide_norms": True}),
    "olmo3": Entry(
        "OLMo 3", _OLMO, _attention_biases,
        attention=lambda config, layer: _typed_window(config, layer) | {"wide_norms": True},
    ),
    "phi3": Entry(
        "Phi-3, Phi-4",
        _LLAMA.but({**dict.fromkeys(QKV, "self_attn.qkv_proj"), **dict.fromkeys(["gate", "up"], "mlp.gate_up_proj")}),
        model=_phi3,
        attention=lambda config, layer: _one_window(config, layer) | _partly_rotated(config, layer),
        rotary_types=("longrope",),
    ),
    "qwen2": Entry("Qwen2, Qwen2.5", _LLAMA, biases=lambda config: QKV, attention=_typed_window),
    "qwen2_5_vl_text": Entry(
        "Qwen2.5-VL", _LLAMA, biases=lambda config: QKV, attention=_qwen2_5_vl_attention,
        unsupported_reason=_qwen2_5_vl_unsupported_reason,
    ),
    "qwen3": Entry("Qwen3", _QWEN3, _attention_biases, attention=_typed_window),
    "qwen3_5_moe_text": replace(
        _QWEN3_5_ENTRY, title="Qwen3.5 with experts", layout=_QWEN3_5_MOE, layer=_qwen3_5_moe_layer
    ),
    "qwen3_5_text": _QWEN3_5_ENTRY,
    "qwen3_moe": Entry(
        "Qwen3 with experts", _QWEN3.but(_EXPERTS), _attention_biases, attention=_one_window,
        layer=lambda config, layer: _unless_dense(config, layer, _qwen3_experts(config)), backends=_TORCH,
    ),
    "qwen3_next": replace(
        _QWEN3_5_ENTRY,
        title="Qwen3-Next",
        layout=_QWEN3_5_MOE.but({
            **dict.fromkeys(["recurrent_in", "recurrent_gate"], "linear_attn.in_proj_qkvz"),
            **dict.fromkeys(["write_rate", "decay_rate"], "linear_attn.in_proj_ba"),
        }),
        layer=_qwen3_next_layer,
    ),
    "qwen3_vl_moe_text": Entry(
        "Qwen3-VL with experts", _QWEN3.but(_EXPERTS, experts_either_way=True), _attention_biases,
        # The published configs have norm_topk_prob, but transformers always normalises over the chosen experts.
        layer=lambda config, layer: _unless_dense(config, layer, _only_experts(config, config.moe_intermediate_size)),
        backends=_TORCH,
    ),
    "qwen3_vl_text": Entry("Qwen3-VL", _QWEN3, _attention_biases),
    "smollm3": Entry(
        "SmolLM3", _LLAMA, _all_biases,
        attention=lambda config, layer: {"rotated": config.head_size * config.no_rope_layers[layer]}
        | _typed_window(config, layer),
        unsupported_reason=lambda config: "it has sliding layers and no use_sliding_window"
        if not config.use_sliding_window and "sliding_attention" in config.layer_types
        else None,
    ),
}  # fmt: skip

WRAPPERS = {
    # transformers caps the logits of Gemma 3's text model only where that stands alone.
    "gemma3": Wrapper("Gemma 3", images=True, two_way_images=True, model={"logit_cap": None}),
    "gemma4": Wrapper("Gemma 4"),
    "gemma4_unified": Wrapper("Gemma 4"),
    "idefics3": Wrapper("SmolVLM, Idefics3", images=True),
    "llava": Wrapper("LLaVA"),
    "mistral3": Wrapper("Ministral 3, Mistral Small 3"),
    "qwen2_5_vl": Wrapper(
        "Qwen2.5-VL",
        images=True,
        old_names={r"^visual\.": "model.visual.", r"^model\.(?=(layers|embed_tokens|norm)\.)": "model.language_model."},
    ),
    "qwen3_5": Wrapper("Qwen3.5", images=True),
    "qwen3_5_moe": Wrapper("Qwen3.5 with experts", images=True),
    "qwen3_vl": Wrapper("Qwen3-VL", images=True, deep_images=True),
    "qwen3_vl_moe": Wrapper("Qwen3-VL with experts", images=True, deep_images=True),
    "smolvlm": Wrapper("SmolVLM2", images=True),
}
