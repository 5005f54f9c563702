"""A model that costs nothing, for tests of what is stored and reused."""

import hashlib

from rowmill.backends.types.results import EngineOutput, Generation
from tests.support.mill import Mill


class HashingBackend:
    """Answers with a hash of the prompt and the seed, so that a stale row shows. Keeps each prompt in `prompts`."""

    def __init__(self):
        self.prompts = []

    def run(self, groups):
        for group in groups:
            samples = [(list(request.prompt), sample) for request in group.requests for sample in request.samples]
            self.prompts += [prompt for prompt, _ in samples]
            yield EngineOutput([(group.id, _generation(prompt, sample)) for prompt, sample in samples])


def _generation(prompt, sample):
    tokens = list(hashlib.sha256(repr((prompt, sample.seed)).encode()).digest()[:3])
    return Generation(sample.key, bytes(tokens).hex(), tokens, [-token / 64 for token in tokens], "eos")


class HashingMill(Mill):
    """Its jobs read token ids from the column `ids`, and so load no tokenizer."""

    def __init__(self, folder, model):
        super().__init__(folder, model)
        self.backend = HashingBackend()

    def job(self, rows=None, out=None, **sections):
        sampling = {"temperature": 1} | sections.get("sampling", {})
        return super().job(rows, out, **{"prompt": {"tokens_column": "ids"}} | sections | {"sampling": sampling})

    def take_prompts(self):
        """The prompts that the model has been asked since the last call."""
        prompts, self.backend.prompts = self.backend.prompts, []
        return prompts


def id_rows(numbers):
    return [{"id": number, "ids": [7, number]} for number in numbers]
