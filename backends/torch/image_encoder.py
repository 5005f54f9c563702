"""Opens a model for `classify` or `embed` on images: from transformers, timm or torchvision."""

from collections.abc import Callable
from typing import Any

import torch

from rowmill.backends.engine.encoding import EncoderBackend
from rowmill.backends.model.facts import ModelFacts, load_error
from rowmill.backends.model.images import decode_image
from rowmill.backends.model.torchvision_models import TORCHVISION, last_layer, weights_of
from rowmill.backends.torch.checkpoint import load_model
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles

# The model, the transform from an image to its input, and the function from a batch to its logits.
_Parts = tuple[Any, Callable[[Any], torch.Tensor], Callable[[torch.Tensor], Any]]


def open_model(files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig, device: str) -> EncoderBackend:
    model, transform, call = (
        _torchvision(files) if files.weights.startswith(TORCHVISION) else _hub(files, facts, execution)
    )
    dtype = getattr(torch, execution.dtype)
    model.to(device, dtype)

    @torch.inference_mode()
    def encode(batch: list[torch.Tensor]) -> list[Any]:
        if len({pixels.shape for pixels in batch}) > 1:
            return [encode([pixels])[0] for pixels in batch]
        pixels = torch.stack(batch).to(device, dtype)
        if execution.task.kind == "classify":
            return call(pixels).float().tolist()
        vectors = (_features(model, call, pixels) if facts.labels else _pooled(model(pixel_values=pixels))).float()
        vectors = vectors[:, : execution.task.dimensions]
        return (torch.nn.functional.normalize(vectors) if execution.task.normalize is True else vectors).tolist()

    return EncoderBackend(
        lambda batch: encode(batch).copy, execution, lambda request: transform(decode_image(request.image))
    )


def _hub(files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig) -> _Parts:
    from transformers import AutoImageProcessor

    try:
        # Pillow even where torchvision is installed: the two resize with other rounding.
        processor = AutoImageProcessor.from_pretrained(
            files.weights, backend="pil", trust_remote_code=files.trust_remote_code
        )
    except Exception as error:
        raise load_error("its image processor", error) from None
    model = load_model(files, execution.dtype, execution.task.kind, facts.family)
    return (
        model,
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        lambda x: model(pixel_values=x).logits,
    )


def _torchvision(files: ModelFiles) -> _Parts:
    from torchvision.models import get_model

    weights = weights_of(files.weights)
    try:
        model = get_model(files.weights.removeprefix(TORCHVISION), weights=weights, progress=False).eval()
    except OSError as error:
        raise load_error("its weights", error) from None
    return model, weights.transforms(), model


def _features(model: Any, call: Callable[[torch.Tensor], Any], pixels: torch.Tensor) -> torch.Tensor:
    """The input of the classifier's last layer."""
    seen: list[torch.Tensor] = []
    with last_layer(model).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        call(pixels)
    return seen[0].mean((2, 3)) if seen[0].ndim == 4 else seen[0]


def _pooled(output: Any) -> torch.Tensor:
    """The model's own pooling, else the first token, or the mean of a feature map."""
    if (pooled := getattr(output, "pooler_output", None)) is not None:
        return pooled.flatten(1)
    states = output.last_hidden_state
    return states.mean((2, 3)) if states.ndim == 4 else states[:, 0]
