"""Computes the reference for `crosscheck`: plain transformers on a CPU, one row at a time."""

from dataclasses import replace
from typing import Any

import torch

from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.processor import Processor
from rowmill.backends.torch import image_encoder, text_encoder
from rowmill.backends.torch.checkpoint import load_model
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles
from rowmill.backends.types.prompts import Conditions, PromptImage, embeddings_of
from rowmill.backends.types.requests import Passage, Request, RequestGroup, ScoreRequest
from rowmill.backends.types.results import Encoding
from rowmill.schemas.job import Dtype


@torch.inference_mode()
def reference_values(
    files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig, dtype: Dtype, requests: list[Request]
) -> dict[str, Any]:
    """By request key: the log-probabilities of each passage's scored tokens, or an encoder's values."""
    if isinstance(requests[0], ScoreRequest):
        model = load_model(files, dtype, "score", facts.family, execution.images)
        processor = Processor(files, facts.vision.token) if execution.images and facts.vision else None
        return {
            request.key: [
                _score(model, passage, request.conditions or {}, execution, processor) for passage in request.passages
            ]
            for request in requests
            if isinstance(request, ScoreRequest)
        }
    alone = replace(
        execution,
        engine="left_pad",
        kernels=None,
        dtype=dtype,
        limits=execution.limits.model_copy(update={"max_batch_rows": 1}),
    )
    encoder = (image_encoder if facts.reads_images else text_encoder).open_model(files, facts, alone, "cpu")
    results = [result for output in encoder.run([RequestGroup(0, requests)]) for _, result in output.results]
    return {result.key: result.values for result in results if isinstance(result, Encoding)}


def _score(
    model: Any, passage: Passage, conditions: Conditions, execution: ExecutionConfig, processor: Processor | None
) -> list[float]:
    embeddings = embeddings_of(conditions, execution.codebooks)
    images = [condition for condition in map(conditions.get, passage.tokens) if isinstance(condition, PromptImage)]
    context, targets = passage.tokens[: -passage.scored], torch.tensor(passage.tokens[-passage.scored :])
    if model.config.is_encoder_decoder:
        logits = model(input_ids=torch.tensor([context]), labels=targets[None]).logits
    elif processor and images:
        logits = model(**processor.model_inputs(torch.tensor([passage.tokens[:-1]]), images, model.dtype)).logits
    elif embeddings:
        table = model.get_input_embeddings()
        rows = [torch.tensor(embeddings[t]) if t in embeddings else table(torch.tensor(t)) for t in passage.tokens[:-1]]
        logits = model(inputs_embeds=torch.stack(rows).to(model.dtype)[None]).logits
    else:
        logits = model(input_ids=torch.tensor([passage.tokens[:-1]])).logits
    return logits[0, -passage.scored :].float().log_softmax(-1)[range(passage.scored), targets].tolist()
