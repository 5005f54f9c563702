"""The forms in which datasets list a row's choices."""

from typing import Any

from rowmill.runner.prompts.messages import decoded, without_padding


def labelled_choices(cell: Any) -> tuple[Any, list[str] | None]:
    """The texts, and the labels by which a target names them. The caller checks the texts."""
    match found := without_padding(decoded(cell)):
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
            return texts, list(map(str, labels))
        case [dict(), *_] if all(isinstance(each, dict) and {"text", "label"} <= each.keys() for each in found):
            return [each["text"] for each in found], [str(each["label"]) for each in found]
        case dict() if all(len(label) == 1 for label in found):  # {"A": ..., "B": ...}
            return list(found.values()), list(found)
    return found, None
