"""Structured output, with token masks from llguidance. A mask depends only on its own sample's tokens."""

import json
import re
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance.numpy import fill_next_token_bitmask_par

from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.requests import Constraint

# With free white space, a small model may write line breaks until its tokens run out.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)
_COMBINING = ("allOf", "anyOf", "oneOf", "$ref")
_ABOUT_OTHER_KEYS = ("additionalProperties", "patternProperties", "minProperties")
_CACHED = 256


@lru_cache(_CACHED)
def constraint_error(constraint: Constraint) -> str | None:
    """Why llguidance cannot enforce `constraint`, or None if it can. Needs no model."""
    try:
        failed, messages = LLMatcher.validate_grammar_with_warnings(_grammar(constraint), limits=_LIMITS)
    except (ValueError, RecursionError) as error:
        failed, messages = True, [str(error)]
    # Any other warning means that some keyword would be ignored.
    messages = [message for message in messages if failed or not message.startswith("no tokenizer")]
    return re.sub(r"\s+", " ", messages[0]).strip().rstrip(".")[:300] if failed or messages else None


def matches_constraint(text: str, constraint: Constraint) -> bool:
    """Whether `text` satisfies a regex or choices constraint."""
    matcher = LLMatcher(_byte_tokenizer(), _grammar(constraint), log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def _grammar(constraint: Constraint) -> str:
    if constraint.kind == "json_schema":
        return LLMatcher.grammar_from_json_schema(
            json.dumps(forbid_extra_keys(json.loads(constraint.source))), defaults=_LAYOUT
        )
    if constraint.kind == "calls":
        return LLMatcher.grammar_from_lark(constraint.source)
    if constraint.kind == "regex":
        return grammar_from("regex", constraint.source)
    return grammar_from("choice", constraint.source)


def json_rule(schema: dict[str, Any]) -> str:
    """A Lark rule that matches JSON of `schema`."""
    return f"%json {json.dumps(forbid_extra_keys(schema) | {'x-guidance': _LAYOUT})}"


def forbid_extra_keys(schema: Any) -> Any:
    """Forbid, in place, the keys that an object schema does not list, since no column would hold them.

    Objects with their own rule for other keys are left alone. So is a schema that combines the keys of several parts,
    since each part would forbid the others' keys.
    """
    nodes = list(subschemas(schema))
    if any(len(node.get("allOf", ())) > 1 or ("properties" in node and node.keys() & _COMBINING) for node in nodes):
        return schema
    for node in nodes:
        listed = node.get("properties")
        if listed and not node.keys() & _ABOUT_OTHER_KEYS and set(node.get("required", ())) <= set(listed):
            node["additionalProperties"] = False
    return schema


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict):
        return
    yield schema
    for key, value in schema.items():
        if key in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
            value = list(value.values())
        elif key not in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
            continue
        for inner in value if isinstance(value, list) else [value]:
            yield from subschemas(inner)


class GrammarCompiler:
    """Compiles and caches constraints, and makes a matcher for each sample. Costs nothing until first used."""

    def __init__(self, tokenizer: Tokenizer | None, eos_ids: frozenset[int], threads: int) -> None:
        self._tokenizer, self._eos_ids, self._threads = tokenizer, eos_ids, threads
        self.vocabulary = tokenizer.vocabulary if tokenizer else 0
        self._compiled = lru_cache(_CACHED)(self._compile)

    def start(self, constraint: Constraint) -> LLMatcher:
        return self._compiled(constraint).deep_copy()

    def fill(self, masks: np.ndarray, matchers: list[tuple[LLMatcher, int]]) -> None:
        """Write each matcher's row of `masks`: bit `token % 32` of word `token // 32` allows the token."""
        if matchers:
            fill_next_token_bitmask_par(self._executor, matchers, masks)

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(self._threads)

    @cached_property
    def _tokens(self) -> LLTokenizer:
        assert self._tokenizer is not None
        return LLTokenizer(self._tokenizer.to_json(), self.vocabulary, sorted(self._eos_ids) or None)

    def _compile(self, constraint: Constraint) -> LLMatcher:
        return LLMatcher(self._tokens, _grammar(constraint), log_level=0, limits=_LIMITS)
