"""Tiny random vision-language models with their processors, and what transformers makes of a chat with them."""

import json
from copy import deepcopy
from functools import cache

import torch
import transformers
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer

from tests.support.encoders import file_of, picture
from tests.support.mill import merged
from tests.support.models import generate_alone, randomised, settings_of
from tests.support.texts import VOCABULARY, byte_level_tokenizer

_TOKENS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "video_token": "<video>"}
IMAGE, START, END, VIDEO = range(VOCABULARY, VOCABULARY + 4)
_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 32, "patch_size": 4}
_QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": 48, "num_position_embeddings": 16}
# A window is 2 x 2 of the image's tokens, so that each picture has several, and some are cut off.
_WINDOWED_TOWER = _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}
_QWEN = {"video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
_QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 64, "max_pixels": 2048}
_SQUARE = {"size": {"height": 32, "width": 32}}
# The text model, other settings, the image processor's, the processor's, and what a chat has for an image.
_MODELS = {
    "idefics3": (
        "llama", {"vision_config": _TOWER, "scale_factor": 4, "pad_token_id": 1},
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 64}}
        | {"max_image_size": {"longest_edge": 32}},
        {"image_seq_len": 4}, "<image>",
    ),
    "gemma3": (
        "gemma3_text",
        {"vision_config": _TOWER, "mm_tokens_per_image": 16, "boi_token_index": START, "eoi_token_index": END},
        {"image_processor_type": "Gemma3ImageProcessor"} | _SQUARE, {"image_seq_length": 16}, "<boi>",
    ),
    "qwen3_vl": (
        "qwen3_vl_text", _QWEN | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}}, _QWEN_PIXELS, {},
        "<boi><image><eoi>",
    ),
    "qwen3_5": ("qwen3_5_text", _QWEN | {"vision_config": _QWEN_TOWER}, _QWEN_PIXELS, {}, "<boi><image><eoi>"),
    "llava": (
        "llama", {"vision_config": _TOWER | {"model_type": "clip_vision_model", "patch_size": 8}},
        {"image_processor_type": "CLIPImageProcessor", "crop_size": 32} | _SQUARE,
        {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}, "<image>",
    ),
    "mistral3": ("ministral3", {"vision_config": _TOWER | {"head_dim": 16}}),
    "gemma4": ("gemma4_text", {}),
    "gemma4_unified": ("gemma4_unified_text", {}),
}  # fmt: skip
_MODELS |= {
    "smolvlm": _MODELS["idefics3"],
    "qwen2_5_vl": ("qwen2_5_vl_text", _QWEN | {"vision_config": _WINDOWED_TOWER}, *_MODELS["qwen3_vl"][2:]),
    "qwen3_5_moe": ("qwen3_5_moe_text", *_MODELS["qwen3_5"][1:]),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", *_MODELS["qwen3_vl"][1:]),
}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
NEW_TOKENS = 6
SAMPLING = {"max_new_tokens": NEW_TOKENS, "logprobs": True}
PICTURES = {f"{seed}.png": picture(seed, size) for seed, size in enumerate([(40, 30), (24, 70)])}
ROWS = [
    {"prompt": "the old mill", "image": ["0.png"]},
    {"prompt": "a slow river turns the wheel", "image": ["0.png"]},
    {"prompt": "the old mill", "image": ["1.png"]},
    {"prompt": "stone and water", "image": ["1.png", "0.png"]},
    {"prompt": "no picture", "image": None},
]


@cache
def saved_model(root, family, **changes):
    """A saved model, shared between tests: copy it before changing it. `changes` apply to its text model."""
    text, settings, *processing = _MODELS[family]
    folder, size = root / "-".join([family, *map(str, changes.items())]), {"vocab_size": VOCABULARY + 8} | changes
    size |= {"vocab_size_per_layer_input": VOCABULARY + 8} if text == "gemma4_text" else {}
    text_config = settings_of(text, model_type=text, **size)
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, text_config=text_config, image_token_id=IMAGE, tie_word_embeddings=False, **deepcopy(settings)
    )
    randomised(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    plain = byte_level_tokenizer()
    plain.add_tokens([*_TOKENS.values(), "<fake_token_around_image>", "<end_of_utterance>"], special_tokens=True)
    plain.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=_TOKENS)
    if processing:
        pixels, options, placeholder = processing
        tokenizer.chat_template = _TEMPLATE.replace("IMAGE", placeholder)
        (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
        (folder / "processor_config.json").write_text(json.dumps(options))
    tokenizer.save_pretrained(folder)
    return folder


def model_inputs(folder, messages, images):
    """The inputs that transformers' processor gives. Qwen's needs torchvision, so its tokens are counted here."""
    tokenizer, pixels = AutoTokenizer.from_pretrained(folder), AutoImageProcessor.from_pretrained(folder, backend="pil")
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if not images:
        return tokenizer(text, return_tensors="pt")
    if not folder.name.startswith("qwen"):
        kind = {"gemma3": "Gemma3Processor", "llava": "LlavaProcessor"}.get(folder.name, "Idefics3Processor")
        processor = getattr(transformers, kind)(pixels, tokenizer, **_MODELS[folder.name][3])
        return processor(images=[images], text=[text], return_tensors="pt")
    features = pixels(images, return_tensors="pt")
    counts = [*(features["image_grid_thw"].prod(1) // 4).tolist(), 0]
    ids = tokenizer(
        "".join(p + "<image>" * n for p, n in zip(text.split("<image>"), counts, strict=True)), return_tensors="pt"
    )
    return {**ids, **features, "mm_token_type_ids": (ids["input_ids"] == IMAGE).long()}


def load_whole(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def chat_of(row):
    """A row's messages and its images."""
    images = [PICTURES[name] for name in row["image"] or ()]
    return [
        {"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": row["prompt"]}]}
    ], images


def expected_of(folder, rows=ROWS):
    model, inputs = load_whole(folder), [dict(model_inputs(folder, *chat_of(row))) for row in rows]
    for row_inputs in inputs:
        del row_inputs["attention_mask"]
    return [
        generate_alone(model, row_inputs.pop("input_ids")[0].tolist(), NEW_TOKENS, **row_inputs)
        for row_inputs in inputs
    ]


def with_pictures(mill, zoo):
    """Write the pictures into the mill's folder, and return a function that runs a job on them."""
    for name, image in PICTURES.items():
        (mill.folder / name).write_bytes(file_of(image))

    def run(family, rows=ROWS, **sections):
        job = {"model": {"uri": str(saved_model(zoo.root, family))}, "prompt": {"image_column": "image"}}
        return mill.run(rows, **merged(job | ({} if sections.get("task") else {"sampling": SAMPLING}), sections))

    return run
