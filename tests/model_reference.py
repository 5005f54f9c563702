"""Writes the table of docs/decoders.md from the table of models. A test checks that the page is current."""

from pathlib import Path

from rowmill.backends.model.decoders.table import TABLE, WRAPPERS

PAGE = Path(__file__).parents[1] / "docs/decoders.md"
MARK = "<!-- `make docs` writes the rest of this page from the table of models. -->\n"


def current_page() -> str:
    rows = [(entry.title, name, "yes" * ("jax" in entry.backends), "") for name, entry in TABLE.items()]
    for name, wrapper in WRAPPERS.items():
        rows.append((wrapper.title, name, "as its text model", "packed" if wrapper.images else "left-padded"))
    lines = [
        f"| {title} | `{name}` | {jax} | {images} |".replace("  ", " ") for title, name, jax, images in sorted(rows)
    ]
    table = "\n".join(["", "| model | `model_type` | JAX | with images |", "|---|---|---|---|", *lines, ""])
    return PAGE.read_text().partition(MARK)[0] + MARK + table


if __name__ == "__main__":
    PAGE.write_text(current_page())
