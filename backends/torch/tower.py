"""A model's own vision tower, for the packed decoder. Each image is encoded alone, so no batch decides its bits."""

import inspect
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import transformers

from rowmill.backends.model.decoders.table import WRAPPERS
from rowmill.backends.model.decoders.weights import stored_tensors
from rowmill.backends.model.facts import ModelFacts, load_error
from rowmill.backends.model.processor import Processor
from rowmill.backends.model.unused_tensors import check_unused
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles
from rowmill.backends.types.prompts import PromptImage
from rowmill.schemas.errors import JobError

_KEPT_BYTES = 1 << 30
_TEXT_MODELS = ("language_model", "text_model")


class Tower:
    def __init__(
        self, files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig, device: str, loaded: Any
    ) -> None:
        """`loaded` is the whole model, where an adapter was merged into it."""
        assert facts.vision is not None
        self._processor, self._deep = Processor(files, facts.vision.token), bool(facts.vision.deep_layers)
        self._model, self._dtype = (
            loaded.base_model if loaded else _load(files, facts, execution),
            getattr(torch, execution.dtype),
        )
        for name in _TEXT_MODELS:
            setattr(self._model, name, None)
        self._model.to(device)
        self._arguments = inspect.signature(self._model.get_image_features).parameters.keys()
        # Beside our CPU kernels torch has one thread, so that several images can have a thread each.
        self._encodes_in_threads, self._device = execution.kernels == "cpu", device
        self._threads, self._max_begun = ThreadPoolExecutor(execution.limits.threads), 2 * execution.limits.threads
        self._expected: dict[str, PromptImage] = {}
        self._begun: dict[str, Future[Any]] = {}
        # Least recently used first.
        self._kept: OrderedDict[str, np.ndarray] = OrderedDict()
        self._kept_bytes = 0

    def expect(self, image: PromptImage) -> None:
        if image.digest not in self._kept and image.digest not in self._begun:
            self._expected[image.digest] = image

    def features(self, image: PromptImage) -> np.ndarray:
        """[length, width], and beside that any embeddings that are added after layers."""
        if image.digest not in self._kept:
            self._begin(image)
            while self._expected and len(self._begun) < self._max_begun:
                self._begin(next(iter(self._expected.values())))
            self._begun[image.digest].exception()
            # The wanted one goes last, so that the others cannot push it out.
            for digest in sorted((key for key, work in self._begun.items() if work.done()), key=image.digest.__eq__):
                found = self._begun.pop(digest).result()
                self._keep(digest, found if self._encodes_in_threads else self._encode(found))
        self._kept.move_to_end(image.digest)
        return self._kept[image.digest]

    def _begin(self, image: PromptImage) -> None:
        def work() -> Any:
            pixels = self._processor.pixels([image])
            return self._encode(pixels) if self._encodes_in_threads else pixels

        self._expected.pop(image.digest, None)
        if image.digest not in self._begun:
            self._begun[image.digest] = self._threads.submit(work)

    @torch.inference_mode()
    def _encode(self, pixels: dict[str, torch.Tensor]) -> np.ndarray:
        inputs = {
            name: value.to(self._device, self._dtype if value.is_floating_point() else None)
            for name, value in pixels.items()
            if name in self._arguments
        }
        found = self._model.get_image_features(**inputs, return_dict=True)
        parts = [found.pooler_output, *(found.deepstack_features if self._deep else ())]
        return torch.cat([torch.cat(list(part)) for part in parts], dim=1).float().cpu().numpy()

    def _keep(self, digest: str, features: np.ndarray) -> None:
        while self._kept and self._kept_bytes + features.nbytes > _KEPT_BYTES:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes
        self._kept[digest] = features
        self._kept_bytes += features.nbytes


def _load(files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig) -> Any:
    """The model without its head and its text model's layers."""
    config = deepcopy(facts.config)
    config.text_config.num_hidden_layers = 0
    for each in (config, config.text_config):
        vars(each).pop("quantization_config", None)
    names = [name for name in stored_tensors(files.weights, config) if not any(part in name for part in _TEXT_MODELS)]
    if any("vis" in name and name.endswith((".weight_scale", ".weight_scale_inv")) for name in names):
        raise JobError("model.uri: its vision tower is quantised, which rowmill does not read. Use another checkpoint.")
    # Where modules have been renamed, only the class with the head finds the tower under both names.
    is_renamed = bool(WRAPPERS[config.model_type].old_names)
    auto_class = transformers.AutoModelForImageTextToText if is_renamed else transformers.AutoModel
    try:
        model, report = auto_class.from_pretrained(
            files.weights, config=config, dtype=getattr(torch, execution.dtype), output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"the checkpoint lacks {missing[0]}")
    except MemoryError:
        raise
    except Exception as error:
        raise load_error("its vision tower", error) from None
    # The decoder's loader checks the text model's tensors.
    parts = {name for name, _ in model.base_model.named_children()} - set(_TEXT_MODELS)
    check_unused((name for name in report["unexpected_keys"] if parts & set(name.split(".")[:2])), facts.config, parts)
    return model.base_model.eval()
