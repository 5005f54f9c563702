"""Runs transformers' vision tower for the packed decoder. Each image is encoded alone, so no batch changes its bits."""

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

_CACHE_BYTES = 1 << 30
_TEXT_MODELS = ("language_model", "text_model")


class VisionTower:
    """Encodes images ahead of their use, and caches their features by digest."""

    def __init__(
        self, files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig, device: str, loaded: Any
    ) -> None:
        """`loaded` is the full transformers model, if it was loaded to merge an adapter, and otherwise None."""
        assert facts.vision is not None
        self._processor, self._deep = Processor(files, facts.vision.token), bool(facts.vision.deep_layers)
        self._model = loaded.base_model if loaded else _load(files, facts, execution)
        self._dtype = getattr(torch, execution.dtype)
        for name in _TEXT_MODELS:
            setattr(self._model, name, None)
        self._model.to(device)
        self._arguments = inspect.signature(self._model.get_image_features).parameters.keys()
        # Beside our CPU kernels torch has one thread, so that several images can have a thread each.
        self._encodes_in_threads, self._device = execution.kernels == "cpu", device
        self._threads, self._max_running = ThreadPoolExecutor(execution.limits.threads), 2 * execution.limits.threads
        self._expected: dict[str, PromptImage] = {}
        self._running: dict[str, Future[Any]] = {}
        # Least recently used first.
        self._cache: OrderedDict[str, np.ndarray] = OrderedDict()
        self._cached_bytes = 0

    def expect(self, image: PromptImage) -> None:
        """Note an image that will be needed soon, so that it can be encoded ahead."""
        if image.digest not in self._cache and image.digest not in self._running:
            self._expected[image.digest] = image

    def features(self, image: PromptImage) -> np.ndarray:
        """The image's embeddings as [tokens, width], followed along the width by any DeepStack embeddings."""
        if image.digest not in self._cache:
            self._submit(image)
            while self._expected and len(self._running) < self._max_running:
                self._submit(next(iter(self._expected.values())))
            self._running[image.digest].exception()
            # The wanted image is stored last, so that the others cannot evict it.
            done = [digest for digest, work in self._running.items() if work.done()]
            for digest in sorted(done, key=image.digest.__eq__):
                result = self._running.pop(digest).result()
                self._store(digest, result if self._encodes_in_threads else self._encode(result))
        self._cache.move_to_end(image.digest)
        return self._cache[image.digest]

    def _submit(self, image: PromptImage) -> None:
        def work() -> Any:
            pixels = self._processor.pixels([image])
            return self._encode(pixels) if self._encodes_in_threads else pixels

        self._expected.pop(image.digest, None)
        if image.digest not in self._running:
            self._running[image.digest] = self._threads.submit(work)

    @torch.inference_mode()
    def _encode(self, pixels: dict[str, torch.Tensor]) -> np.ndarray:
        inputs = {
            name: value.to(self._device, self._dtype if value.is_floating_point() else None)
            for name, value in pixels.items()
            if name in self._arguments
        }
        output = self._model.get_image_features(**inputs, return_dict=True)
        parts = [output.pooler_output, *(output.deepstack_features if self._deep else ())]
        return torch.cat([torch.cat(list(part)) for part in parts], dim=1).float().cpu().numpy()

    def _store(self, digest: str, features: np.ndarray) -> None:
        while self._cache and self._cached_bytes + features.nbytes > _CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        self._cache[digest] = features
        self._cached_bytes += features.nbytes


def _load(files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig) -> Any:
    """The model without its head and its text model's layers."""
    config = deepcopy(facts.config)
    config.text_config.num_hidden_layers = 0
    for part in (config, config.text_config):
        vars(part).pop("quantization_config", None)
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
