"""Wraps a vision-language model's transformers processor, which gives an image's prompt tokens and its pixel inputs."""

from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from PIL import Image

from rowmill.backends.model.facts import load_error
from rowmill.backends.model.images import decode_image
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.execution import ModelFiles
from rowmill.backends.types.prompts import FIRST_VIRTUAL_TOKEN, PromptImage
from rowmill.schemas.errors import JobError, RowError, describe

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_CACHED_SIZES = 4096


class Expansion(NamedTuple):
    """How an image of some size appears in a prompt."""

    # What replaces the placeholder in a prompt's text.
    text: str
    # As in `PromptImage`.
    length: int
    grid: tuple[int, int] | None


class Processor:
    """The image side of one vision-language model. `expansion(size)` gives an image's `Expansion`."""

    def __init__(self, files: ModelFiles, image_token: int) -> None:
        try:
            self._inner = _load(files)
        except JobError:
            raise
        except ImportError as error:
            raise JobError(f"model.uri: its image processor needs another package. {describe(error)}.") from None
        except Exception as error:
            raise load_error("its image processor", error) from None
        self.image_token = image_token
        self.placeholder: str = getattr(self._inner, "image_token", None) or ""
        # Qwen's chat templates put these tokens around the placeholder. Other processors add their own.
        self._frame: tuple[str, ...] = tuple(
            getattr(self._inner, f"vision_{end}_token", "") for end in ("start", "end")
        )
        self.chat_template = self._inner.chat_template
        # An expansion depends only on the image's size.
        self.expansion = lru_cache(_CACHED_SIZES)(self._expansion)

    def placeholders(self, images: int) -> str:
        """The text that stands for so many images in a prompt without a chat template."""
        return self.placeholder.join(self._frame) * images

    def expand(self, text: str, expansions: list[str]) -> str:
        """Replace each placeholder by its expansion. One that a row's text spells has been marked by now, and stays."""
        try:
            return self._inner.get_text_with_replacements([text], images_replacements=expansions)[0][0]
        except StopIteration:
            raise RowError("bad_messages", f"the prompt has more of {self.placeholder} than images.") from None

    def pixels(self, images: list[PromptImage]) -> dict[str, Any]:
        """The model's inputs for these images, other than the tokens, as torch tensors."""
        inputs = self._call([decode_image(image.data) for image in images], return_tensors="pt")
        return {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}

    def model_inputs(self, tokens: Any, images: list[PromptImage], dtype: Any) -> dict[str, Any]:
        """The arguments of transformers' model. `tokens` is a tensor of one row, with these images' virtual tokens."""
        ids, pixels = tokens.masked_fill(tokens >= FIRST_VIRTUAL_TOKEN, self.image_token), self.pixels(images)
        types = {name: (ids == self.image_token).long() for name in _TOKEN_TYPES if name in pixels}
        pixels = {
            name: tensor.to(ids.device, dtype if tensor.is_floating_point() else None)
            for name, tensor in pixels.items()
        }
        return pixels | types | {"input_ids": ids}

    def _call(self, images: list[Image.Image], **options: Any) -> Any:
        return self._inner(images=[images], text=[self.placeholder * len(images)], **options)

    def _expansion(self, size: tuple[int, int]) -> Expansion:
        try:
            inputs = self._call([Image.new("RGB", size, "white")], return_text_replacement_offsets=True)
        except MemoryError:
            raise
        except Exception as error:
            raise RowError("bad_image", f"the model's image processor refuses it: {describe(error)}.") from None
        if not (inputs.get("text_replacement_offsets") and self.placeholder):
            raise JobError(
                "model.uri: its processor does not tell which tokens stand for an image. Choose another model."
            )
        grid = None
        if "image_grid_thw" in inputs:
            height, width = (
                int(side) // self._inner.image_processor.merge_size for side in inputs["image_grid_thw"][0][1:]
            )
            grid = height, width
        text = inputs["text_replacement_offsets"][0][0]["replacement"]
        return Expansion(text, list(inputs["input_ids"][0]).count(self.image_token), grid)


def _load(files: ModelFiles) -> Any:
    from transformers import AutoConfig, AutoImageProcessor
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    processor_class = PROCESSOR_MAPPING[
        type(AutoConfig.from_pretrained(files.weights, trust_remote_code=files.trust_remote_code))
    ]
    # Pillow even where torchvision is installed: the two resize with other rounding.
    parts = {"image_processor": AutoImageProcessor.from_pretrained(files.weights, backend="pil")}
    parts["tokenizer"] = Tokenizer(files).inner
    # A video processor needs torchvision and is never called, so a subclass accepts a stand-in for it.
    parts |= dict.fromkeys({"video_processor"} & set(processor_class.get_attributes()), SimpleNamespace())
    unchecked = {"check_argument_for_proper_class": lambda *_: None, "__repr__": object.__repr__}
    return type(processor_class.__name__, (processor_class,), unchecked).from_pretrained(files.weights, **parts)  # type: ignore[attr-defined]
