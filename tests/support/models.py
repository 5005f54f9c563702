"""Tiny random models, and what transformers itself makes of them."""

from copy import deepcopy
from functools import cache

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rowmill.backends.model.decoders.architectures import model_types
from tests.support.texts import BOS, EOS, VOCABULARY, byte_level_tokenizer

SMOLLM2, GPT2, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m"

_SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
_LLAMA = _SIZES | {"intermediate_size": 100, "num_key_value_heads": 2}
_SLIDING = _LLAMA | {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _SLIDING | {"head_dim": 12, "final_logit_softcapping": 4.0, "tie_word_embeddings": False}
_GEMMA4 = _GEMMA | {
    "num_hidden_layers": 4, "layer_types": _SLIDING["layer_types"] * 2, "head_dim": 16, "global_head_dim": 32,
    "num_global_key_value_heads": 1, "attention_k_eq_v": True, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
}  # fmt: skip
_GRANITE = _LLAMA | {
    "embedding_multiplier": 3.0, "logits_scaling": 0.7, "residual_multiplier": 0.6, "attention_multiplier": 0.2,
}  # fmt: skip
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2], "mrope_interleaved": True}
_HYBRID = _SIZES | {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 24,
    "num_key_value_heads": 2, "linear_key_head_dim": 12, "linear_value_head_dim": 20, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "rope_parameters": _AXES | {"partial_rotary_factor": 0.5},
}  # fmt: skip
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
_SHAPES = {
    "gpt2": _SIZES,
    "gpt_neox": _SIZES | {"intermediate_size": 100, "hidden_size": 64},
    "gptj": _SIZES | {"rotary_dim": 4},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 20},
    "qwen2": _LLAMA | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": _LLAMA | {"head_dim": 24},
    "gemma2": _GEMMA | {"query_pre_attn_scalar": 7, "attn_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 7, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "gemma4_text": _GEMMA4 | {
        "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY, "enable_moe_block": True,
        "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24,
    },
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": _SLIDING | {
        "head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.5, "rope_parameters": _YARN,
    },
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE | {
        "layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0,
        "shared_intermediate_size": 72, "position_embedding_type": "rope", "mamba_n_heads": 4,
    },
    "ministral": _SLIDING | {"head_dim": 12},
    "ministral3": _LLAMA | {"head_dim": 12, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    "mixtral": _LLAMA | {"num_local_experts": 4, "sliding_window": 20},
    "olmo2": _LLAMA,
    "olmo3": _SLIDING | {"rope_scaling": _YARN},
    "phi3": _LLAMA | {"pad_token_id": EOS, "sliding_window": 20, "partial_rotary_factor": 0.5},
    "qwen3_5_text": _HYBRID | {"intermediate_size": 100},
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 56},
    "qwen3_moe": _LLAMA | _EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3_next": _HYBRID | _EXPERTS | {
        "shared_expert_intermediate_size": 56, "intermediate_size": 100, "mlp_only_layers": [1],
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    },
    "qwen2_5_vl_text": _LLAMA | {
        "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 3, 2]},
    },
    "qwen3_vl_moe_text": _LLAMA | _EXPERTS | {
        "num_hidden_layers": 3, "mlp_only_layers": [1], "head_dim": 12, "rope_parameters": _AXES,
    },
    "qwen3_vl_text": _LLAMA | {"head_dim": 12, "rope_parameters": _AXES},
    "smollm3": _LLAMA | {
        "pad_token_id": EOS, "no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 20,
    },
    "opt": _SIZES | {"ffn_dim": 100, "word_embed_proj_dim": 48},
    "bloom": {"hidden_size": 48, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 48, "num_hidden_layers": 2, "state_size": 4, "tie_word_embeddings": False},
    "bart": {"d_model": 48, "decoder_layers": 2, "encoder_layers": 2, "forced_eos_token_id": None},
}  # fmt: skip
# These exist only inside a vision-language model, and have no causal class of their own.
_INNER = {"qwen2_5_vl_text", "qwen3_vl_moe_text", "qwen3_vl_text"}
DECODERS = [family for family in model_types("torch") if family not in _INNER]
# Between them: fused matrices, learned positions, sliding windows, shared keys, sinks, experts and recurrent layers.
COVERING = ["llama", "gpt2", "gemma4_text", "gpt_oss", "qwen3_next"]


def settings_of(family, **changes):
    return deepcopy({"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS} | _SHAPES[family] | changes)


def random_model(family, seed=0, **changes):
    torch.manual_seed(seed)
    return randomised(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings_of(family, **changes))))


@torch.no_grad()
def randomised(model):
    """The model with random weights, large enough that a wrong mask or position changes the greedy tokens."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, 1.5 / (weight[0].numel() if weight.ndim > 3 else weight.shape[-1]) ** 0.5)
        elif name.endswith("A_log"):
            weight.uniform_(-4, 0)  # Some heads remember far back.
        else:
            # Where a norm adds 1 to its weight, that starts at 0.
            weight.normal_(float(name.endswith(("weight", "scale")) and bool(weight.any())), 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1)
    return model.eval()


class Zoo:
    """Saves each tiny model once for all tests."""

    def __init__(self, root):
        self.root, self._folders = root, {}

    def folder(self, family, seed=0, tokenizer=None, **changes):
        """A saved model, shared between tests: copy it before changing it. `tokenizer` has its tokenizer's options."""
        key = repr((family, seed, tokenizer, changes))
        if key not in self._folders:
            folder = self._folders[key] = self.root / f"{family}-{len(self._folders)}"
            random_model(family, seed, **changes).save_pretrained(folder)
            if tokenizer is not False:
                byte_level_tokenizer(**tokenizer or {}).save_pretrained(folder)
        return self._folders[key]


def with_lora(model, folder, targets=("q_proj", "down_proj")):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=list(targets), init_lora_weights=False)
    adapted = get_peft_model(load_reference(model), config).eval()
    adapted.save_pretrained(folder)
    return adapted


def load_reference(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


@cache
def tokenizer_of(model):
    return AutoTokenizer.from_pretrained(model)


@torch.no_grad()
def generate_alone(model, prompt, new_tokens, **options):
    """transformers' greedy tokens for one row of ids, and their log-probabilities."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    tokens = output.sequences[0, len(prompt) :].tolist()
    return tokens, [
        logits[0].log_softmax(-1)[token].item() for logits, token in zip(output.logits, tokens, strict=True)
    ]


@torch.no_grad()
def token_logprobs(model, tokens):
    """The log-probability of each token but the first, from one plain forward pass."""
    logits = model(torch.tensor([tokens[:-1]])).logits[0]
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()
