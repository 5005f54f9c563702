"""XL memory as plain loops over segments, one row at a time. Each gives the logits of every position."""

import sys
from contextlib import contextmanager

import torch
from transformers import AttentionInterface


def seen_by(start, segment, memory, sinks, length):
    """The positions that the segment at `start` attends to, itself included."""
    return sorted({*range(min(sinks, start)), *range(max(0, start - memory), min(start + segment, length))})


@torch.no_grad()
def reencoding_loop(model, tokens, segment, memory, sinks):
    logits = []
    for start in range(0, len(tokens), segment):
        seen = seen_by(start, segment, memory, sinks, len(tokens))
        logits.append(model(torch.tensor([[tokens[at] for at in seen]])).logits[0, seen.index(start) :])
    return torch.cat(logits)


@torch.no_grad()
def key_value_loop(model, tokens, segment, memory, sinks):
    """Keeps every key unrotated, and rotates those that a segment sees to positions from 0."""
    family = sys.modules[type(model).__module__]
    rotate, history, seen, logits = family.apply_rotary_pos_emb, {}, [], []

    def attention(module, query, key, value, mask, scaling, **_):
        old = history.get(module, (key[:, :, :0], value[:, :, :0]))
        history[module] = keys, values = torch.cat([old[0], key], 2), torch.cat([old[1], value], 2)
        cos, sin = model.base_model.rotary_emb(key, torch.arange(len(seen))[None])
        new = query.shape[2]
        query = rotate(query, query, cos[:, -new:], sin[:, -new:])[0]
        keys = rotate(keys[:, :, seen], keys[:, :, seen], cos, sin)[0]
        causal = torch.ones(new, len(seen), dtype=torch.bool).tril(len(seen) - new)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query, keys, values[:, :, seen], causal, scale=scaling, enable_gqa=True
        )
        return mixed.transpose(1, 2), None

    with _attending_with(model, family, attention):
        for start in range(0, len(tokens), segment):
            seen[:] = seen_by(start, segment, memory, sinks, len(tokens))
            logits.append(model(torch.tensor([tokens[start : start + segment]]), use_cache=False).logits[0])
    return torch.cat(logits)


@contextmanager
def _attending_with(model, family, attention):
    AttentionInterface.register("segment_loop", attention)
    rotate, family.apply_rotary_pos_emb = family.apply_rotary_pos_emb, lambda query, key, *_, **__: (query, key)
    model.config._attn_implementation = "segment_loop"
    try:
        yield
    finally:
        family.apply_rotary_pos_emb, model.config._attn_implementation = rotate, "eager"


@torch.no_grad()
def mems_loop(network, tokens):
    mems, logits = None, []
    for piece in torch.tensor([tokens]).split(network.max_seq_len, dim=1):
        out, mems = network(piece, mems=mems, return_mems=True)
        logits.append(out[0])
    return torch.cat(logits)


def greedy_after(loop, prompt, tokens):
    """The greedy token after `prompt` and each prefix of `tokens`. These equal `tokens` if those are greedy."""
    return loop([*prompt, *tokens[:-1]])[len(prompt) - 1 :].argmax(-1).tolist()


def logprobs(loop, tokens):
    return loop(tokens[:-1]).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()
