"""The head for each kind of request that a decoder serves."""

from rowmill.backends.api import ModelFiles, Route
from rowmill.backends.generation import GenerationHead
from rowmill.backends.scoring import ScoringHead
from rowmill.backends.sequence import Head
from rowmill.backends.support import ModelFacts
from rowmill.backends.text import Tokenizer


def open_head(files: ModelFiles, facts: ModelFacts, route: Route) -> Head:
    if route.task.kind != "generate":
        return ScoringHead(facts.rotary_threshold, route.codebooks)
    return GenerationHead(
        Tokenizer(files) if files.tokenizer else None, facts.vocabulary, facts.eos_ids, route.codebooks
    )
