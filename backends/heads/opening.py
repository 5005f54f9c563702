"""The head that turns a decoder's logits into the results of a task."""

from rowmill.backends.heads.generation import GenerationHead
from rowmill.backends.heads.scoring import ScoringHead
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.text import load_tokenizer
from rowmill.backends.model.traits import end_tokens
from rowmill.backends.types.protocols import Head
from rowmill.backends.types.route import ModelFiles, Route


def open_head(files: ModelFiles, facts: ModelFacts, route: Route) -> Head:
    if route.task.kind != "generate":
        return ScoringHead(facts.rotary_threshold, route.codebooks)
    tokenizer = load_tokenizer(files)
    return GenerationHead(
        tokenizer,
        facts.vocabulary,
        end_tokens(facts, tokenizer),
        route.codebooks,
        route.plans_ahead,
        route.limits.threads,
    )
