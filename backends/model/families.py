"""Tells a model's family from its config, and lists the tasks that each family can do on each back end."""

from typing import Any, Literal

from rowmill.schemas.errors import JobError

Family = Literal[
    "causal", "seq2seq", "classifier", "tagger", "masked", "encoder", "image classifier", "image encoder", "speech"
]

# The tasks that the engine's loop runs. Encoders do the others.
DECODING = ("generate", "score", "choose")
# family -> back end -> tasks
SUPPORT: dict[Family, dict[str, tuple[str, ...]]] = {
    "causal": {"torch": (*DECODING, "embed"), "jax": DECODING},
    "seq2seq": {"torch": DECODING},
    "classifier": {"torch": ("classify", "embed")},
    "tagger": {"torch": ("tag", "embed")},
    "masked": {"torch": ("fill_mask", "embed")},
    "encoder": {"torch": ("embed",)},
    "image classifier": {"torch": ("classify", "embed")},
    "image encoder": {"torch": ("embed",)},
    "speech": {"torch": ("transcribe",)},
}
_NAMES: dict[Family, str] = {
    "causal": "a causal language model",
    "seq2seq": "an encoder-decoder model",
    "classifier": "a text classifier",
    "tagger": "a token classifier",
    "masked": "a masked language model",
    "encoder": "a text encoder without a head that rowmill can use",
    "image classifier": "an image classifier",
    "image encoder": "an image encoder without a classifier",
    "speech": "a speech recogniser",
}


def family_of(config: Any, has_remote_code: bool) -> Family:
    """The family of the class that the checkpoint was saved from, since any other head would get random weights."""
    from transformers.models.auto import modeling_auto as auto

    kind, saved = config.model_type, (config.architectures or [""])[0]
    if kind == "whisper" and saved in ("", "WhisperForConditionalGeneration"):
        return "speech"
    if kind == "whisper" or saved.endswith("ForCTC"):
        raise JobError(
            f"model.uri: of speech models, only a whole Whisper runs, and this is a {saved}. Choose another."
        )
    if kind == "timm_wrapper" or saved.endswith(("ForImageClassification", "ForImageClassificationWithTeacher")):
        return "image classifier" if config.num_labels else "image encoder"
    if saved.endswith("ForSequenceClassification"):
        return "classifier"
    if saved.endswith("ForTokenClassification") and not hasattr(config, "num_channels"):
        return "tagger"
    if config.is_encoder_decoder and not saved.endswith("EncoderModel"):
        if kind not in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
            raise JobError(f"model.uri: this {kind} model does not turn text into text. Choose another.")
        return "seq2seq"
    masks = kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    if saved.endswith("ForMaskedLM") or (masks and (not saved or saved.endswith("ForPreTraining"))):
        return "masked"
    if (
        has_remote_code
        or saved.endswith("ForCausalLM")
        or (kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not masks)
    ):
        # Without its head, a decoder still generates if the head is its embedding.
        headless = saved.endswith("Model") and "LMHead" not in saved and not config.tie_word_embeddings
        return "encoder" if headless else "causal"
    if sees_images(config) and saved.endswith("ForConditionalGeneration"):
        return "causal"
    if hasattr(config, "num_channels"):
        return "image encoder"
    if not hasattr(config, "vocab_size") or hasattr(config, "vision_config") or hasattr(config, "audio_config"):
        raise JobError(f"model.uri: this {kind} model takes neither text alone nor images alone. Choose another.")
    return "encoder"


def sees_images(config: Any) -> bool:
    """Whether the config is that of a vision-language model, which takes images among a prompt's tokens."""
    from transformers.models.auto import modeling_auto as auto

    has_token = getattr(config, "image_token_id", None) is not None
    return has_token and config.model_type in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def check_fit(family: Family, task: str, backend: str) -> None:
    """Raise JobError unless a model of this family can do the task on the back end."""
    fitting = SUPPORT[family]["torch"]
    if task not in fitting:
        hint = (
            " To classify with it, use choose, with the labels as choices."
            if task == "classify" and "choose" in fitting
            else ""
        )
        hint += " Recordings need a Whisper model, such as openai/whisper-base." * (task == "transcribe")
        hint += " Set task.kind: transcribe." * (family == "speech")
        raise JobError(
            f"task.kind: the model is {_NAMES[family]}, which cannot {task}. It fits: {', '.join(fitting)}.{hint}"
        )
    if task not in SUPPORT[family].get(backend, ()):
        raise JobError(f"hardware.backend: {backend} cannot {task} with {_NAMES[family]}. Use backend torch.")
