"""Tiny random models of the families that are not causal, and images."""

import io

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.texts import WORDS

_TEXT = {"vocab_size": 32, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
_TEXT |= {"max_position_embeddings": 64}
_VIT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 40, "image_size": 32}
_STARTS = {"vocab_size": 32, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0, "d_model": 32}
_SHAPES = {
    "distilbert": _TEXT | {"hidden_dim": 100},
    "modernbert": _TEXT
    | {"intermediate_size": 100, "num_hidden_layers": 3, "local_attention": 8, "global_attn_every_n_layers": 2}
    | dict.fromkeys(["bos_token_id", "cls_token_id"], 1)
    | dict.fromkeys(["eos_token_id", "sep_token_id"], 2),
    "t5": _STARTS | {"d_kv": 8, "d_ff": 40, "num_layers": 2, "num_heads": 4},
    "bart": _STARTS
    | {"encoder_layers": 1, "decoder_layers": 2, "forced_eos_token_id": None, "max_position_embeddings": 64},
    "vit": _VIT,
    "deit": _VIT,
    "beit": _VIT,
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "segformer": {"hidden_sizes": [8, 8, 10, 16], "depths": [1, 1, 1, 1]},
}


def word_tokenizer():
    names = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", *WORDS]
    names += [f"w{index}" for index in range(32 - len(names))]
    inner = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 1), ("[SEP]", 2)]
    )
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "cls", "sep", "mask", "unk")}
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=inputs, **special)


def saved(folder, class_name, **changes):
    """Saves a model of that transformers class with what it needs to read its input, and returns it."""
    kind = getattr(transformers, class_name)
    family = kind.config_class.model_type
    torch.manual_seed(0)
    model = kind(kind.config_class(**_SHAPES.get(family, _TEXT | {"intermediate_size": 100}) | changes)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(0, 1.5 / weight[0].numel() ** 0.5)
        if family == "bart" and hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_()
    model.save_pretrained(folder)
    if not hasattr(model.config, "num_channels"):
        word_tokenizer().save_pretrained(folder)
    else:
        (folder / "preprocessor_config.json").write_text(
            '{"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}'
        )
    return model


def picture(seed=0, size=(40, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def file_of(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()
