"""Writes a dense Llama, Granite or Qwen model with a byte-level tokenizer as llama.cpp reads it.

python -m benchmarks.peers.gguf_export MODEL FILE
"""

import json
import sys
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def write_gguf(name: str | Path, file: Path, kind: str = "F32", split: str = "smollm") -> Path:
    """`kind` is the type of the matrices, and `split` llama.cpp's name for the tokenizer's way to find words."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    config, state = model.config, json.loads(tokenizer.backend_tokenizer.to_str())
    writer, head_size = gguf.GGUFWriter(file, config.model_type), model.model.layers[0].self_attn.head_dim
    writer.add_context_length(min(2048, config.max_position_embeddings))
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(base := config.rope_parameters["rope_theta"])
    if config.model_type == "granite":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if config.rope_parameters["rope_type"] == "llama3":
        plain = base ** -(torch.arange(0, head_size, 2) / head_size)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))))
    writer.add_token_types([3 if token in tokenizer.added_tokens_decoder else 1 for token in range(len(tokenizer))])
    writer.add_token_merges([" ".join(pair) for pair in state["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for key, tensor in model.named_parameters():
        if ("q_proj" in key or "k_proj" in key) and not config.model_type.startswith("qwen"):
            # llama.cpp turns neighbouring values where transformers turns the two halves of a head.
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        own = gguf.GGMLQuantizationType[kind if tensor.ndim > 1 else "F32"]
        stored = gguf.quantize(tensor.detach().float().numpy(), own)
        writer.add_tensor(str(names.get_name(key, [".weight", ".bias"])), stored, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


if __name__ == "__main__":
    write_gguf(sys.argv[1], Path(sys.argv[2]), "F16")
