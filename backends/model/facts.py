"""Reads what a model's config says about it, including whether the packed engine can run it. Loads no weights."""

import json
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rowmill.backends.model.decoders.architectures import ACTIVATIONS, ROTARY_TYPES, entry_of, unsupported_reason
from rowmill.backends.model.decoders.config import rotary_settings
from rowmill.backends.model.decoders.quantized import adopt_quantization_file, read_quantization
from rowmill.backends.model.decoders.table import WRAPPERS
from rowmill.backends.model.families import Family, family_of, sees_images
from rowmill.backends.model.lora import Lora
from rowmill.backends.model.parameters import estimate_parameters
from rowmill.backends.model.sentence_config import SentenceConfig, read_activation, read_sentence_config
from rowmill.backends.model.speech import SpeechFacts, read_speech_facts
from rowmill.backends.model.torchvision_models import TORCHVISION, feature_size, weights_of
from rowmill.backends.types.execution import ModelFiles
from rowmill.backends.types.sequence import Window
from rowmill.schemas.errors import JobError, describe
from rowmill.schemas.tasks import TaskSettings

PACKED_ENCODERS = ("bert", "distilbert", "modernbert", "roberta", "xlm-roberta")
# The library that transformers needs for each of these quantisation methods.
_QUANTIZERS = {"awq": "gptqmodel", "gptq": "gptqmodel"}
# Model types whose first two positions are reserved for padding.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
# TransformerWrapper arguments that put more than one matrix between the last states and the logits.
_OTHER_HEADS = ("mixture_of_softmax", "sigsoftmax_logits", "return_only_embed", "looped", "add_continuous_pred_head")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")


@dataclass(frozen=True)
class VisionFacts:
    """What a vision-language model's config says about its images."""

    # The placeholder token that the vision tower's embeddings replace.
    token: int
    # Whether the tower feeds the packed decoder.
    packed: bool
    # How many tokens of an image attend to one another both ways, and so must be in one step. 0: none.
    two_way_tokens: int = 0
    # How many of the decoder's first layers get further embeddings from the tower (DeepStack).
    deep_layers: int = 0


@dataclass(frozen=True)
class ModelFacts:
    """What planning and loading need to know about a model."""

    # transformers' config, or the arguments of an x-transformers model.
    config: Any
    vocabulary: int
    # The maximum length of a sequence, if the model has a limit.
    context: int | None
    eos_ids: frozenset[int]
    # Past this length, the rotary frequencies follow the longest row of a batch.
    rotary_threshold: int | None
    # Why the packed engine cannot run the model. None if it can.
    unpackable: str | None
    # A rough count, which only bounds `auto` settings.
    parameters: int
    bos_id: int | None = None
    rotary: bool = False
    # The XL segment and memory lengths that the model was trained with.
    trained_window: Window | None = None
    family: Family = "causal"
    # The size of the model's embeddings.
    width: int = 0
    labels: tuple[str, ...] = ()
    # transformers' `problem_type`: what a classifier's logits mean.
    problem_type: str | None = None
    # The activation that a CrossEncoder was saved with, by its class name in torch.
    activation: str | None = None
    sentence: SentenceConfig | None = None
    # Whether `embed` would run remote code: the config maps AutoModel to a class that comes with the model.
    has_remote_body: bool = False
    # Whether some layers keep a recurrent state in place of keys and values.
    is_recurrent: bool = False
    # Set for a model that takes images in its prompts.
    vision: VisionFacts | None = None
    # Whether a multimodal config names end tokens that its text model's config lacks.
    has_wrapper_eos: bool = False
    has_adapter: bool = False
    # Set for a model that transcribes.
    speech: SpeechFacts | None = None

    @property
    def reads_images(self) -> bool:
        return self.family.startswith("image")

    @property
    def is_decoder(self) -> bool:
        """Whether the model's body is a causal decoder, whatever head it has."""
        return self.family == "causal" or entry_of(self.config) is not None


def sentence_settings(facts: ModelFacts, task: TaskSettings) -> SentenceConfig:
    """How to embed: the model's sentence-transformers settings, overridden by the job's."""
    settings = facts.sentence or SentenceConfig(("last" if facts.family == "causal" else "mean",))
    if settings.unsupported:
        raise JobError(
            f"model.uri: its sentence-transformers module {settings.unsupported} is not supported. Use another model."
        )
    if task.pooling != "auto" and settings.dense and len(settings.poolings) > 1:
        raise JobError("task.pooling: the model's dense layer needs its own poolings. Remove the key.")
    settings = settings if task.pooling == "auto" else replace(settings, poolings=(task.pooling,))
    settings = replace(settings, dimensions=task.dimensions, cuts_first=True) if task.dimensions else settings
    return settings if task.normalize == "auto" else replace(settings, normalize=task.normalize, cuts_first=True)


def max_text_tokens(facts: ModelFacts, tokenizer_limit: int | None, task: str) -> int | None:
    """The maximum tokens of a text for an encoding task, special tokens included. None if there is no limit."""
    saved_limit = facts.sentence.max_tokens if facts.sentence and task == "embed" else None
    return min(filter(None, [facts.context, saved_limit or tokenizer_limit]), default=None)


def quiet_transformers() -> None:
    """Turn off transformers' warnings and progress bars. rowmill checks and reports what matters in them."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


def is_slim(folder: Path) -> bool:
    """Whether the folder holds a mesh-transformer-jax GPT-J checkpoint."""
    return (folder / "shard_0").is_dir()


def read_facts(files: ModelFiles) -> ModelFacts:
    from transformers import AutoConfig, GenerationConfig

    quiet_transformers()
    if files.weights.startswith(TORCHVISION):
        return _torchvision_facts(files.weights)
    try:
        path = Path(files.weights) / "config.json"
        if is_slim(path.parent) and not path.exists():
            config = AutoConfig.for_model("gptj")  # The defaults are those of GPT-J 6B.
        elif {"attn_layers", "num_tokens"} <= (raw_config := json.loads(path.read_bytes())).keys():
            return _x_transformers_facts(raw_config, files)
        elif "pretrained_cfg" in raw_config and find_spec("timm") is None:
            raise JobError("model.uri: it is a timm model. Install rowmill with its `vision` extra.")
        else:
            config = AutoConfig.from_pretrained(files.weights, trust_remote_code=files.trust_remote_code)
            adopt_quantization_file(config, path.parent)
        has_generation_config = (Path(files.weights) / "generation_config.json").exists()
        generation = GenerationConfig.from_pretrained(files.weights) if has_generation_config else None
        generation_eos = generation.eos_token_id if generation else None
    except JobError:
        raise
    except Exception as error:
        raise load_error("its config", error) from None
    has_remote_code = files.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    family = family_of(config, has_remote_code)
    has_labels = "classifier" in family or family == "tagger"
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels)) if has_labels else ()
    _check_quantization(config)
    if family.startswith("image"):
        return _image_facts(config, labels, _image_width(config, bool(labels)))
    if family == "speech":
        return _speech_facts(config, read_speech_facts(generation))
    text = config.get_text_config()
    inner_eos, outer_eos = (_ids(getattr(part, "eos_token_id", None)) for part in (text, config))
    context = next((value for key in _CONTEXT_KEYS if (value := getattr(text, key, None)) and value > 0), None)
    rotary = getattr(text, "rope_parameters", None) or {}
    if context and config.model_type in _OFFSET_POSITIONS:
        context -= 2
    context, threshold = _scaled_context(context, rotary)
    unpackable = "it brings its own code" if has_remote_code else _unpackable_reason(config, family)
    return ModelFacts(
        config,
        (files.adapter and Lora(files.adapter).vocabulary) or text.vocab_size,
        context,
        inner_eos | outer_eos if generation_eos is None else _ids(generation_eos),
        threshold,
        unpackable,
        estimate_parameters(config, is_packed_decoder=not unpackable and entry_of(config) is not None),
        getattr(text, "bos_token_id", None),
        bool(rotary) or config.model_type == "gptj",
        family=family,
        width=getattr(text, "word_embed_proj_dim", None) or getattr(text, "hidden_size", 0),
        problem_type=getattr(config, "problem_type", None),
        labels=labels,
        activation=read_activation(Path(files.weights), config),
        sentence=read_sentence_config(Path(files.weights)),
        has_remote_body=files.trust_remote_code and "AutoModel" in getattr(config, "auto_map", {}),
        is_recurrent="linear_attention" in (getattr(text, "layer_types", None) or ()),
        vision=_vision_facts(config) if family == "causal" else None,
        has_wrapper_eos=generation_eos is None and not outer_eos <= inner_eos,
        has_adapter=bool(files.adapter),
    )


def _ids(ids: Any) -> frozenset[int]:
    return frozenset([ids] if isinstance(ids, int) else ids or ())


def _check_quantization(config: Any) -> None:
    """Refuse a method that nothing here reads. transformers would load its weights without their scales."""
    quantization = read_quantization(config)
    if not (quantization.unsupported_reason and (method := quantization.method)):
        return
    from transformers.utils.quantization_config import QuantizationMethod

    is_known = method in {known.value for known in QuantizationMethod}
    if not is_known or ((library := _QUANTIZERS.get(method)) and not find_spec(library)):
        raise JobError(
            f"model.uri: {quantization.unsupported_reason}, which rowmill does "
            "not read. Use the model's unquantised checkpoint, or one in FP8, GGUF, 4-bit AWQ or GPTQ."
        )


def _scaled_context(context: int | None, rotary: dict[str, Any]) -> tuple[int | None, int | None]:
    """The context length after rotary scaling, and the length past which frequencies depend on the row."""
    reaches, threshold = [], None
    # With one setting for each type of layer, a scaled layer reaches no further than the others.
    for part in [part for part in rotary.values() if isinstance(part, dict)] or [rotary]:
        kind, reach = part.get("rope_type"), context or 0
        if kind == "dynamic" and context:
            threshold, reach = context, int(context * part["factor"])
        elif kind == "longrope":
            threshold = part["original_max_position_embeddings"]
        elif kind in ("yarn", "linear") and context and part.get("factor"):
            reach = max(context, int(part.get("original_max_position_embeddings", context) * part["factor"]))
        reaches.append(reach)
    return min(reaches) or None, threshold


def _image_facts(config: Any, labels: tuple[str, ...], width: int) -> ModelFacts:
    family: Family = "image classifier" if labels else "image encoder"
    facts = ModelFacts(config, 0, None, frozenset(), None, "it reads images", 10**8, family=family, width=width)
    return replace(facts, labels=labels, problem_type=getattr(config, "problem_type", None))


def _speech_facts(config: Any, speech: SpeechFacts) -> ModelFacts:
    width, vocabulary = config.d_model, config.vocab_size
    parameters = width * (width * (12 * config.encoder_layers + 16 * config.decoder_layers) + vocabulary)
    facts = ModelFacts(config, vocabulary, None, frozenset(), None, "it reads audio", parameters, family="speech")
    return replace(facts, width=width, speech=speech)


def _image_width(config: Any, classifies: bool) -> int:
    from transformers import AutoModelForImageClassification

    if classifies:
        return feature_size(lambda: AutoModelForImageClassification.from_config(config))
    return getattr(config, "num_features", None) or getattr(config, "hidden_size", None) or config.hidden_sizes[-1]


def _torchvision_facts(uri: str) -> ModelFacts:
    labels = tuple(weights_of(uri).meta["categories"])
    from torchvision.models import get_model

    return _image_facts(None, labels, feature_size(lambda: get_model(uri.removeprefix(TORCHVISION))))


def _x_transformers_facts(arguments: dict[str, Any], files: ModelFiles) -> ModelFacts:
    if find_spec("x_transformers") is None:
        raise JobError("model.uri: it is an x-transformers model. Install rowmill with its `xl` extra.")
    if files.adapter:
        raise JobError("model.adapter: an x-transformers model takes none. Remove the key.")
    if used := [name for name in _OTHER_HEADS if arguments.get(name)]:
        raise JobError(f"model.uri: x-transformers' {used[0]} is not supported. Use a model without it.")
    bos, eos = arguments.pop("bos_token_id", None), arguments.pop("eos_token_id", ())
    width, depth = arguments["attn_layers"]["dim"], arguments["attn_layers"]["depth"]
    return ModelFacts(
        arguments,
        arguments["num_tokens"],
        context=None,
        eos_ids=_ids(eos),
        rotary_threshold=None,
        unpackable="it is an x-transformers model",
        parameters=width * (12 * width * depth + 2 * arguments["num_tokens"]),
        bos_id=bos,
        trained_window=Window(arguments["max_seq_len"], arguments.get("max_mem_len", 0), 0, "states"),
    )


def load_error(what: str, error: Exception) -> JobError:
    """The error to raise when part of a model, such as "its config", fails to load."""
    if "trust_remote_code" in str(error):
        return JobError("model.uri: the model brings its own code. If you trust it, set model.trust_remote_code: true.")
    return JobError(f"model.uri: cannot load {what}: {describe(error)}. Check that the model's files are complete.")


def encoder_activation(config: Any) -> str:
    keys = ("hidden_act", "hidden_activation", "activation")
    return next((getattr(config, key) for key in keys if hasattr(type(config), key)), "")


def _unpackable_reason(config: Any, family: Family) -> str | None:
    if family == "causal" or entry_of(config):
        return unsupported_reason(config, "torch")
    positions = (
        "absolute" if config.model_type == "modernbert" else getattr(config, "position_embedding_type", "absolute")
    )
    plain = positions == "absolute" and not getattr(config, "is_decoder", 0)
    plain &= all(settings.get("rope_type", "default") in ROTARY_TYPES for settings in rotary_settings(config))
    activation = encoder_activation(config)
    fits = config.model_type in PACKED_ENCODERS and plain and activation in ACTIVATIONS
    return (
        None if fits and not getattr(config, "quantization_config", None) else f"it is a {config.model_type} {family}"
    )


def _vision_facts(config: Any) -> VisionFacts | None:
    if not sees_images(config):
        return None
    if not ((wrapper := WRAPPERS.get(config.model_type)) and wrapper.images):
        return VisionFacts(config.image_token_id, packed=False)
    deep = len(config.vision_config.deepstack_visual_indexes) if wrapper.deep_images else 0
    return VisionFacts(config.image_token_id, True, config.mm_tokens_per_image if wrapper.two_way_images else 0, deep)
