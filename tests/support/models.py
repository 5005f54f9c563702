"""Tiny random models, and what transformers itself makes of them."""

from functools import cache

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.support.texts import BOS, EOS, VOCABULARY, byte_level_tokenizer

SMOLLM2, GPT2, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m"

_SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
_LLAMA = _SIZES | {"intermediate_size": 100, "num_key_value_heads": 2}
_SHAPES = {
    "gpt2": _SIZES,
    "gpt_neox": _SIZES | {"intermediate_size": 100, "hidden_size": 64},
    "gptj": _SIZES | {"rotary_dim": 4},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 20},
    "qwen2": _LLAMA | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": _LLAMA | {"head_dim": 24},
    "gemma2": _LLAMA | {"head_dim": 12, "sliding_window": 20, "tie_word_embeddings": False},
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "phi3": _LLAMA | {"pad_token_id": EOS},
    "opt": _SIZES | {"ffn_dim": 100, "word_embed_proj_dim": 48},
    "bloom": {"hidden_size": 48, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 48, "num_hidden_layers": 2, "state_size": 4, "tie_word_embeddings": False},
    "bart": {"d_model": 48, "decoder_layers": 2, "encoder_layers": 2, "forced_eos_token_id": None},
}


def random_model(family, seed=0, **changes):
    """Its weights are large enough that a wrong mask or position changes the greedy tokens."""
    settings = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS} | _SHAPES[family] | changes
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(0, 1.5 / weight.shape[-1] ** 0.5)
            else:
                weight.normal_(1 if name.endswith("weight") else 0, 0.2)
    return model.eval()


class Zoo:
    def __init__(self, root):
        self._root, self._folders = root, {}

    def folder(self, family, seed=0, tokenizer=None, **changes):
        """A saved model, shared between tests: copy it before changing it. `tokenizer` holds that one's options."""
        key = repr((family, seed, tokenizer, changes))
        if key not in self._folders:
            folder = self._folders[key] = self._root / f"{family}-{len(self._folders)}"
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
    """Of each token but the first, from one plain forward pass."""
    logits = model(torch.tensor([tokens[:-1]])).logits[0]
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()
