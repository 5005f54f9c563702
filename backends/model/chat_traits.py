"""Reads what a model's chat template and generation config decide about a job's `auto` settings."""

import json
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from rowmill.backends.model.chat import ChatEncoder
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.model.thought_markers import confirmed_markers, phase_after
from rowmill.backends.types.execution import ModelFiles
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.sampling import MODEL_SETTINGS, Sampling
from rowmill.schemas.stored import ChatTraits


def chat_traits_of(job: Job, files: ModelFiles, tokenizer: Tokenizer | None, vocabulary: int) -> ChatTraits:
    """Whether the model has a chat template, whether it reasons, and if so the sampling that it recommends."""
    if tokenizer is None or job.task.kind != "generate":
        return ChatTraits(has_template=bool(tokenizer and tokenizer.has_chat_template))
    encoder = ChatEncoder(tokenizer, job.prompt.chat_options, datetime.now(UTC), vocabulary)
    markers = confirmed_markers(tokenizer, encoder)
    is_plain = job.prompt.chat is False or job.prompt.tokens_column
    may_think = markers and not is_plain and phase_after(encoder.sample_prompt(), markers) != "answer"
    sampling = _recommended_sampling(Path(files.weights) / "generation_config.json") if may_think else {}
    return ChatTraits(has_template=tokenizer.has_chat_template, thinks=bool(markers), sampling=sampling)


def _recommended_sampling(path: Path) -> dict[str, int | float]:
    """The sampling settings in generation_config.json. Empty if the model asks for greedy decoding."""
    config = json.loads(path.read_bytes()) if path.exists() else {}
    if not config.get("do_sample", config.get("temperature")):
        return {}
    settings = {"temperature": 1.0} | {key: config[key] for key in MODEL_SETTINGS if config.get(key) not in (None, -1)}
    try:
        return Sampling.model_validate(settings).model_dump(include=set(settings))
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise JobError(f"model.uri: {key} in its generation_config.json is out of range. Correct it there.") from None
