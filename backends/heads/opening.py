"""The head for each kind of request that a decoder serves."""

from rowmill.backends.heads.generation import GenerationHead
from rowmill.backends.heads.scoring import ScoringHead
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.route import ModelFiles, Route
from rowmill.backends.types.sequence import Head


def open_head(files: ModelFiles, facts: ModelFacts, route: Route) -> Head:
    if route.task.kind != "generate":
        return ScoringHead(facts.rotary_threshold, route.codebooks)
    return GenerationHead(
        Tokenizer(files) if files.tokenizer else None, facts.vocabulary, facts.eos_ids, route.codebooks
    )
