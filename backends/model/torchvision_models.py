"""`model.uri: torchvision:NAME`: torchvision's classifiers with their default weights."""

from typing import Any

from rowmill.schemas.errors import JobError, suggest

TORCHVISION = "torchvision:"


def weights_of(uri: str) -> Any:
    """torchvision's default weights for the model. They also give its image transform and class names."""
    try:
        from torchvision import models
    except (ImportError, RuntimeError):
        raise JobError(
            "model.uri: it needs a torchvision that fits torch. Install rowmill with its `vision` extra."
        ) from None
    name, known = uri.removeprefix(TORCHVISION), models.list_models(models)
    if name not in known:
        raise JobError(f"model.uri: torchvision has no classifier {name!r}. {suggest(name, known)}")
    return models.get_model_weights(name).DEFAULT


def last_layer(model: Any) -> Any:
    import torch

    return [module for module in model.modules() if isinstance(module, torch.nn.Linear | torch.nn.Conv2d)][-1]


def feature_size(build: Any) -> int:
    """The input width of the last layer of the model that `build()` returns, if possible without making weights."""
    import torch

    try:
        with torch.device("meta"):
            return last_layer(build()).weight.shape[1]
    except (NotImplementedError, RuntimeError):  # Some constructors compute with tensors.
        return last_layer(build()).weight.shape[1]
