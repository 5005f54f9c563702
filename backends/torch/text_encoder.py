"""Opens a model for `classify`, `tag`, `fill_mask` or `embed` on text."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from rowmill.backends.engine.encoding import EncoderBackend
from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.model.facts import ModelFacts, sentence_settings
from rowmill.backends.torch.checkpoint import load_model
from rowmill.backends.torch.packed_encoder import PackedEncoder
from rowmill.backends.torch.pooling import Pooler
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles
from rowmill.backends.types.outputs import Pending
from rowmill.backends.types.requests import EncodeRequest


class PaddedEncoder:
    """Runs any transformers model on batches that are padded on the right."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # A decoder's classifier finds each row's last token by the pad id, so without one it takes a row at a time.
        self._pad = getattr(model.config, "pad_token_id", None)

    def classify(self, batch: list[EncodeRequest]) -> list[torch.Tensor]:
        if len(batch) > 1 and (self._pad is None or self._model.config.is_encoder_decoder):
            return [self.classify([request])[0] for request in batch]
        return list(self._call(batch).logits.float().cpu())

    def tag(self, batch: list[EncodeRequest]) -> list[torch.Tensor]:
        rows = zip(self._call(batch).logits.float().cpu(), batch, strict=True)
        return [logits[: len(request.prompt)] for logits, request in rows]

    def fill(self, batch: list[EncodeRequest]) -> list[torch.Tensor]:
        rows = zip(self._call(batch).logits, batch, strict=True)
        return [logits[list(request.masks)].float().cpu() for logits, request in rows]

    def states(self, batch: list[EncodeRequest]) -> list[torch.Tensor]:
        rows = zip(self._call(batch).last_hidden_state.float().cpu(), batch, strict=True)
        return [states[: len(request.prompt)] for states, request in rows]

    def _call(self, batch: list[EncodeRequest]) -> Any:
        def padded(rows: list[tuple[int, ...]], value: int = 0) -> torch.Tensor:
            return pad_sequence([*map(torch.tensor, rows)], batch_first=True, padding_value=value).to(
                self._model.device
            )

        types = {}
        if any(request.types for request in batch):
            types["token_type_ids"] = padded([request.types or (0,) * len(request.prompt) for request in batch])
        mask = padded([(1,) * len(request.prompt) for request in batch])
        return self._model(
            input_ids=padded([request.prompt for request in batch], self._pad or 0), attention_mask=mask, **types
        )


def open_model(files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig, device: str) -> EncoderBackend:
    task, packed = execution.task, execution.engine == "packed"
    model = load_model(files, "float32" if packed else execution.dtype, task.kind, facts.family)
    pooler = Pooler(sentence_settings(facts, task), files) if task.kind == "embed" else None

    def finish(values: torch.Tensor) -> Any:
        """A row's result, from its pooled states or its logits."""
        if pooler:
            return pooler.project(values).numpy()
        if task.kind != "fill_mask":
            return (values.softmax(-1) if task.kind == "tag" else values).tolist()
        best = values.log_softmax(-1).topk(min(task.top_n, values.shape[-1]))
        return [list(zip(*mask, strict=True)) for mask in zip(best.indices.tolist(), best.values.tolist(), strict=True)]

    if execution.kernels == "cuda":
        from rowmill.backends.torch.cuda_encoder import CudaEncoder  # Triton comes only with torch's CUDA builds.

        on_gpu = CudaEncoder(
            model, execution, device, facts.context or 0, *((pooler.poolings, pooler.skipped) if pooler else ((), 0))
        )

        def launch(batch: list[EncodeRequest]) -> Pending[list[Any]]:
            pending = on_gpu(batch)
            # Copy each row: torch's sums can depend on an address's alignment.
            return torch.inference_mode()(lambda: [finish(torch.from_numpy(row).clone()) for row in pending()])

        return EncoderBackend(launch, execution)
    body = PackedEncoder(model, CpuKernels(execution.weights), task.kind) if packed else PaddedEncoder(model.to(device))
    read = {"embed": body.states, "classify": body.classify, "tag": body.tag, "fill_mask": body.fill}[task.kind]

    @torch.inference_mode()
    def encode(batch: list[EncodeRequest]) -> Pending[list[Any]]:
        return [finish(pooler.pool(values) if pooler else values) for values in read(batch)].copy

    return EncoderBackend(encode, execution)
