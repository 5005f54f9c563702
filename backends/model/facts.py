"""What a model's config says about it, and whether the packed engine takes it. Loads no weights."""

import json
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rowmill.backends.model.decoders.architectures import ACTIVATIONS, ROTARY_TYPES, entry_of, unsupported_reason
from rowmill.backends.model.decoders.config import rotary_settings
from rowmill.backends.model.decoders.quantized import adopt_quantization_file, read_quantization
from rowmill.backends.model.families import Family, family_of
from rowmill.backends.model.lora import Lora
from rowmill.backends.model.parameters import estimate_parameters
from rowmill.backends.model.sentence_config import SentenceConfig, read_activation, read_sentence_config
from rowmill.backends.model.torchvision_models import TORCHVISION, feature_size, weights_of
from rowmill.backends.model.vision_language import VisionFacts, read_vision_facts
from rowmill.backends.types.execution import ModelFiles
from rowmill.backends.types.sequence import Window
from rowmill.schemas.errors import JobError, describe
from rowmill.schemas.tasks import TaskSettings

PACKED_ENCODERS = ("bert", "distilbert", "modernbert", "roberta", "xlm-roberta")
# transformers reads these only through a library of their own.
_QUANTIZERS = {"awq": "gptqmodel", "gptq": "gptqmodel"}
# Their first positions are kept for padding.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
# TransformerWrapper arguments that put more than one matrix between the last states and the logits.
_OTHER_HEADS = ("mixture_of_softmax", "sigsoftmax_logits", "return_only_embed", "looped", "add_continuous_pred_head")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")


@dataclass(frozen=True)
class ModelFacts:
    # transformers' config, or the arguments of an x-transformers model.
    config: Any
    vocabulary: int
    # The most positions in one sequence, if the model has a limit.
    context: int | None
    eos_ids: frozenset[int]
    # Past this length, the rotary frequencies follow the longest row of a batch.
    rotary_threshold: int | None
    # Why the packed engine cannot run it.
    unpackable: str | None
    # A rough count: it only bounds `auto` settings.
    parameters: int
    bos_id: int | None = None
    rotary: bool = False
    # The segments and memory that it was trained with.
    own_window: Window | None = None
    family: Family = "causal"
    # Of an embedding.
    width: int = 0
    labels: tuple[str, ...] = ()
    # What a classifier's logits mean, in transformers' words.
    problem_type: str | None = None
    # The one that a CrossEncoder was saved with, as torch names it.
    activation: str | None = None
    sentence: SentenceConfig | None = None
    # The model without its head is code of its own, which `embed` would run.
    own_body: bool = False
    # Whether it has layers that keep a state in place of keys and values.
    is_recurrent: bool = False
    # Of a model that takes images in its prompts.
    vision: VisionFacts | None = None
    # Whether some of its end tokens are named only by the config around its text model's.
    has_wrapper_eos: bool = False
    has_adapter: bool = False

    @property
    def reads_images(self) -> bool:
        return self.family.startswith("image")

    @property
    def is_decoder(self) -> bool:
        """Whatever head it has, its body is a causal model."""
        return self.family == "causal" or entry_of(self.config) is not None


def sentence_settings(facts: ModelFacts, task: TaskSettings) -> SentenceConfig:
    """The model's own way to embed, with the job's settings laid over it."""
    own = facts.sentence or SentenceConfig(("last" if facts.family == "causal" else "mean",))
    if own.unsupported:
        raise JobError(
            f"model.uri: its sentence-transformers module {own.unsupported} is not supported. Choose another model."
        )
    if task.pooling != "auto" and own.dense and len(own.poolings) > 1:
        raise JobError("task.pooling: the model's dense layer needs its own poolings. Remove the key.")
    own = own if task.pooling == "auto" else replace(own, poolings=(task.pooling,))
    own = replace(own, dimensions=task.dimensions, cuts_first=True) if task.dimensions else own
    return own if task.normalize == "auto" else replace(own, normalize=task.normalize, cuts_first=True)


def text_room(facts: ModelFacts, tokenizer_limit: int | None, task: str) -> int | None:
    """The most tokens of a text that is read once, with its special tokens."""
    own = facts.sentence.max_tokens if facts.sentence and task == "embed" else None
    return min(filter(None, [facts.context, own or tokenizer_limit]), default=None)


def quiet_transformers() -> None:
    """Its warnings and bars would break into our log. What matters in them is checked and reported by name."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


def is_slim(folder: Path) -> bool:
    """Whether it is a mesh-transformer-jax GPT-J checkpoint."""
    return (folder / "shard_0").is_dir()


def read_facts(files: ModelFiles) -> ModelFacts:
    from transformers import AutoConfig, GenerationConfig

    quiet_transformers()
    if files.weights.startswith(TORCHVISION):
        return _torchvision_facts(files.weights)
    try:
        path = Path(files.weights) / "config.json"
        if is_slim(path.parent) and not path.exists():
            config = AutoConfig.for_model("gptj")  # Its defaults are GPT-J 6B.
        elif {"attn_layers", "num_tokens"} <= (written := json.loads(path.read_bytes())).keys():
            return _x_transformers_facts(written, files)
        elif "pretrained_cfg" in written and find_spec("timm") is None:
            raise JobError("model.uri: it is a timm model. Install rowmill with its `vision` extra.")
        else:
            config = AutoConfig.from_pretrained(files.weights, trust_remote_code=files.trust_remote_code)
            adopt_quantization_file(config, path.parent)
        has_own = (Path(files.weights) / "generation_config.json").exists()
        own_eos = GenerationConfig.from_pretrained(files.weights).eos_token_id if has_own else None
    except JobError:
        raise
    except Exception as error:
        raise load_error("its config", error) from None
    custom = files.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    family = family_of(config, custom)
    has_labels = "classifier" in family or family == "tagger"
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels)) if has_labels else ()
    _check_quantization(config)
    if family.startswith("image"):
        return _image_facts(config, labels, _image_width(config, bool(labels)))
    text = config.get_text_config()
    inner_eos, outer_eos = (_ids(getattr(each, "eos_token_id", None)) for each in (text, config))
    context = next((value for key in _CONTEXT_KEYS if (value := getattr(text, key, None)) and value > 0), None)
    rotary = getattr(text, "rope_parameters", None) or {}
    if context and config.model_type in _OFFSET_POSITIONS:
        context -= 2
    context, threshold = _scaled_context(context, rotary)
    unpackable = "it brings its own code" if custom else _why_unpackable(config, family)
    return ModelFacts(
        config,
        (files.adapter and Lora(files.adapter).vocabulary) or text.vocab_size,
        context,
        inner_eos | outer_eos if own_eos is None else _ids(own_eos),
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
        own_body=files.trust_remote_code and "AutoModel" in getattr(config, "auto_map", {}),
        is_recurrent="linear_attention" in (getattr(text, "layer_types", None) or ()),
        vision=read_vision_facts(config) if family == "causal" else None,
        has_wrapper_eos=own_eos is None and not outer_eos <= inner_eos,
        has_adapter=bool(files.adapter),
    )


def _ids(given: Any) -> frozenset[int]:
    return frozenset([given] if isinstance(given, int) else given or ())


def _check_quantization(config: Any) -> None:
    """transformers passes over a method that it does not know, and loads the weights without their scales."""
    found = read_quantization(config)
    if not (found.unsupported_reason and (method := found.method)):
        return
    from transformers.utils.quantization_config import QuantizationMethod

    is_known = method in {each.value for each in QuantizationMethod}
    if not is_known or ((library := _QUANTIZERS.get(method)) and not find_spec(library)):
        raise JobError(
            f"model.uri: {found.unsupported_reason}, which rowmill does "
            "not read. Use the model's unquantised checkpoint, or one in FP8, GGUF, 4-bit AWQ or GPTQ."
        )


def _scaled_context(context: int | None, rotary: dict[str, Any]) -> tuple[int | None, int | None]:
    """The context that rotary scaling gives, and the length past which the frequencies follow a row's own."""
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


def _image_width(config: Any, classifies: bool) -> int:
    from transformers import AutoModelForImageClassification

    if classifies:
        return feature_size(lambda: AutoModelForImageClassification.from_config(config))
    return getattr(config, "num_features", None) or getattr(config, "hidden_size", None) or config.hidden_sizes[-1]


def _torchvision_facts(uri: str) -> ModelFacts:
    labels = tuple(weights_of(uri).meta["categories"])
    from torchvision.models import get_model

    return _image_facts(None, labels, feature_size(lambda: get_model(uri.removeprefix(TORCHVISION))))


def _x_transformers_facts(written: dict[str, Any], files: ModelFiles) -> ModelFacts:
    if find_spec("x_transformers") is None:
        raise JobError("model.uri: it is an x-transformers model. Install rowmill with its `xl` extra.")
    if files.adapter:
        raise JobError("model.adapter: an x-transformers model takes none. Remove the key.")
    if used := [name for name in _OTHER_HEADS if written.get(name)]:
        raise JobError(f"model.uri: x-transformers' {used[0]} is not supported. Use a model without it.")
    bos, eos = written.pop("bos_token_id", None), written.pop("eos_token_id", ())
    width, depth = written["attn_layers"]["dim"], written["attn_layers"]["depth"]
    return ModelFacts(
        written,
        written["num_tokens"],
        context=None,
        eos_ids=_ids(eos),
        rotary_threshold=None,
        unpackable="it is an x-transformers model",
        parameters=width * (12 * width * depth + 2 * written["num_tokens"]),
        bos_id=bos,
        own_window=Window(written["max_seq_len"], written.get("max_mem_len", 0), 0, "states"),
    )


def load_error(what: str, error: Exception) -> JobError:
    if "trust_remote_code" in str(error):
        return JobError("model.uri: the model brings its own code. If you trust it, set model.trust_remote_code: true.")
    return JobError(f"model.uri: cannot load {what}: {describe(error)}. Check that the model's files are complete.")


def encoder_activation(config: Any) -> str:
    keys = ("hidden_act", "hidden_activation", "activation")
    return next((getattr(config, key) for key in keys if hasattr(type(config), key)), "")


def _why_unpackable(config: Any, family: Family) -> str | None:
    if family == "causal" or entry_of(config):
        return unsupported_reason(config, "torch")
    positions = (
        "absolute" if config.model_type == "modernbert" else getattr(config, "position_embedding_type", "absolute")
    )
    plain = positions == "absolute" and not getattr(config, "is_decoder", 0)
    plain &= all(each.get("rope_type", "default") in ROTARY_TYPES for each in rotary_settings(config))
    activation = encoder_activation(config)
    fits = config.model_type in PACKED_ENCODERS and plain and activation in ACTIVATIONS
    return (
        None if fits and not getattr(config, "quantization_config", None) else f"it is a {config.model_type} {family}"
    )
