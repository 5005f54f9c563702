"""Takes out of a JSON Schema what llguidance cannot enforce. Results are then checked against the whole."""

import json
from typing import Any

from rowmill.backends.output_processors.constraints import constraint_error, subschemas
from rowmill.backends.types.requests import Constraint

# They give a result its shape, so a schema without them would not be the same one, only looser.
_STRUCTURE = {
    "type", "properties", "required", "items", "prefixItems", "additionalProperties", "enum", "const",
    "allOf", "anyOf", "oneOf", "$ref", "$defs", "definitions", "$id", "$schema", "title", "description",
}  # fmt: skip


def loosened(whole: Constraint) -> Constraint:
    """It may still be refused."""
    schema, dropped = json.loads(whole.source), []
    for node in list(subschemas(schema)):
        for keyword in [keyword for keyword in node if keyword not in _STRUCTURE]:
            if _is_refused({keyword: node[keyword]}):
                del node[keyword]
                dropped.append(keyword)
                if keyword == "patternProperties":
                    node.pop("additionalProperties", None)  # It would now apply to the keys that matched.
    # llguidance takes oneOf only where it can prove that the branches exclude one another.
    for node in list(subschemas(schema)) if _is_refused(schema) else ():
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
            dropped.append("oneOf")
    return Constraint(
        "json_schema", json.dumps(schema, ensure_ascii=False), whole.source, tuple(dict.fromkeys(dropped))
    )


def _is_refused(schema: dict[str, Any]) -> bool:
    return constraint_error(Constraint("json_schema", json.dumps(schema))) is not None
