"""Chooses the output processor for a decoder's task."""

from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.outputs import end_tokens
from rowmill.backends.model.text import load_tokenizer
from rowmill.backends.output_processors.generation import GenerationProcessor
from rowmill.backends.output_processors.scoring import ScoringProcessor
from rowmill.backends.types.batch import OutputProcessor
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles


def open_processor(files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig) -> OutputProcessor:
    if execution.task.kind != "generate":
        return ScoringProcessor(facts.rotary_threshold, execution.codebooks)
    tokenizer = load_tokenizer(files)
    return GenerationProcessor(
        tokenizer,
        facts.vocabulary,
        end_tokens(facts, tokenizer),
        execution.codebooks,
        execution.plans_ahead,
        execution.limits.threads,
    )
