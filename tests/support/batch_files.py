"""OpenAI Batch files, in and out."""

import json

from rowmill.runner.output.export import ExportOptions, export

HELLO = [{"role": "user", "content": "the mill"}]


def lines(*bodies):
    def url(body):
        return "/v1/" + (
            "chat/completions" if "messages" in body else "embeddings" if "input" in body else "completions"
        )

    return [
        {"custom_id": f"r{n}", "method": "POST", "url": url(b), "body": {"model": "any"} | b}
        for n, b in enumerate(bodies)
    ]


def exported(run):
    export(str(run.folder), str(run.folder / "replies.jsonl"), ExportOptions())
    return list(map(json.loads, (run.folder / "replies.jsonl").read_text().splitlines()))
