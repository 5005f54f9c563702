"""lm-evaluation-harness on rowmill's engine: `python -m rowmill.runner.lm_eval --model rowmill ...`.

Texts are tokenised and truncated as in the harness's own `hf` model, and rowmill runs jobs on the token ids.
"""

import os
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from jinja2 import TemplateError

from rowmill.backends.model.facts import read_facts
from rowmill.backends.model.sources import ModelSources
from rowmill.backends.model.text import Tokenizer
from rowmill.runner.api import Engine
from rowmill.runner.model_args import job_from_model_args
from rowmill.runner.terminal import log_line, start_logging
from rowmill.schemas.errors import JobError, RowmillError, RunError
from rowmill.schemas.sampling import Sampling

try:
    from lm_eval import utils
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models import utils as model_utils  # Registers the harness's own models too.
except ImportError:
    if __name__ == "__main__":
        sys.exit("error: lm-eval is not installed. Install rowmill with its `lm-eval` extra.")
    raise

__all__ = ["RowmillLM"]

_DEFAULT_NEW_TOKENS = 256
# Under --use_cache, requests run in rounds that grow to about this long, and each is cached as it ends.
_FIRST_ROUND_ROWS, _ROUND_SECONDS = 64, 60.0


@register_model("rowmill")
class RowmillLM(TemplateLM):
    """A model for the harness. It takes the usual arguments of `hf`, and any `model.` or `hardware.` key of a job."""

    def __init__(
        self,
        pretrained: str = "",
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        device: str | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        **settings: Any,
    ) -> None:
        """`batch_size` and `max_batch_size` are ignored: rowmill batches by itself."""
        super().__init__()
        # The harness passes cuda:0 unless it is told otherwise, whatever the machine has.
        hardware = {"accelerator": device} if device in ("cpu", "mps") else {}
        base = {"model": {"uri": pretrained}, "hardware": hardware}
        self._job = job = job_from_model_args(base, settings, "--model_args", ("model", "hardware"))
        if job.hardware.backend == "server":
            raise JobError("hardware.backend: the harness has its own models for servers, such as local-completions.")
        files = ModelSources(job, None).fetch(tensors=False)
        facts, self.tokenizer = read_facts(files), Tokenizer(files).inner
        self.backend = "seq2seq" if facts.family == "seq2seq" else "causal"
        self.max_length = int(max_length or facts.context or 2048)
        self._add_bos, self._prefix, self._think_end = add_bos_token, prefix_token_id, self._as_id(think_end_token)
        if enable_thinking and think_end_token is None:
            raise JobError("--model_args: enable_thinking needs think_end_token, or thoughts would be graded. Add it.")
        # cuda:0 may be only the harness's default, and so leaves all GPUs in use.
        self._gpu = int(match[1]) if (match := re.fullmatch(r"cuda:([1-9]\d*)", device or "")) else None
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._chat_options, self._engine = (chat_template_args or {}) | thinking, Engine()

    def _as_id(self, token: str | int | None) -> str | int | None:
        """The id of a special token, which a decoded reply does not show. Other text is returned as it is."""
        if isinstance(token, str) and token.isdecimal():
            return int(token)
        special = {added.content: id_ for id_, added in self.tokenizer.added_tokens_decoder.items() if added.special}
        return special.get(token, token)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return next(id_ for id_ in (self._prefix, self.tokenizer.bos_token_id, self.eot_token_id) if id_ is not None)

    @property
    def tokenizer_name(self) -> str:
        return (self._job.model.tokenizer or self._job.model.uri).replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            has_bos = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_bos and self._add_bos is not False
        tokens, bos = self.tokenizer.encode(string, add_special_tokens=add_special_tokens), self.tokenizer.bos_token_id
        lacks_bos = add_special_tokens and self._add_bos and bos is not None and tokens[:1] != [bos]
        return [bos, *tokens] if lacks_bos else tokens

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        options |= self._chat_options | {"tokenize": False}
        try:
            return self.tokenizer.apply_chat_template(chat_history, **options)
        except TemplateError:
            log_line("WARNING", "The chat template refuses the chat, so its system message is left out, as `hf` does")
            turns = [message for message in chat_history if message["role"] != "system"]
            return self.tokenizer.apply_chat_template(turns, **options)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        answers: dict[int, tuple[float, bool]] = {}
        for at, answers[at] in self._scores(requests):
            if requests[at][0] is not None:
                self.cache_hook.add_partial("loglikelihood", requests[at][0], answers[at])
        return [answers[at] for at in range(len(requests))]

    def _scores(self, requests: list[Any]) -> Iterator[tuple[int, tuple[float, bool]]]:
        """Yield every request's position with its log-probability and whether it is greedy, in any order."""
        rows = {}
        for at, (_, context, continuation) in enumerate(requests):
            room = self.max_length + (1 - len(continuation) if self.backend == "causal" else 0)
            if continuation:
                rows[at] = {"prompt": context[-max(1, room) :], "scored": continuation}
            else:
                yield at, (0.0, True)
        task = {"kind": "score", "continuation_tokens_column": "scored"}
        for at, row in self._run(rows, {"task": task}, ["out_logprob", "out_is_greedy"]):
            yield at, (row["out_logprob"], row["out_is_greedy"])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (number, *utils.make_disjoint_window(window))
            for number, tokens in enumerate(self.tok_encode(request.args[0]) for request in requests)
            for window in utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)
        ]
        counts, logprobs = Counter(number for number, *_ in windows), defaultdict[int, dict[int, float]](dict)
        sums = [0.0] * len(requests)
        for at, (logprob, _) in self._scores(windows):
            logprobs[number := windows[at][0]][at] = logprob
            if len(logprobs[number]) == counts[number]:
                sums[number] = sum(value for _, value in sorted(logprobs[number].items()))
                self.cache_hook.add_partial("loglikelihood_rolling", requests[number].args, sums[number])
        return sums

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        groups: dict[str, list[int]] = defaultdict(list)
        for at, request in enumerate(requests):
            groups[repr(request.args[1])].append(at)
        texts = [""] * len(requests)
        for members in groups.values():
            sampling, until = self._sampling(requests[members[0]].args[1])
            room = self.max_length - (sampling["max_new_tokens"] if self.backend == "causal" else 0)
            if room <= 0:
                raise JobError(f"max_gen_toks: the model has only {self.max_length} positions. Lower it.")
            prompts = ((self.tok_encode(requests[at].args[0]) or [self.prefix_token_id])[-room:] for at in members)
            rows = {index: {"prompt": prompt} for index, prompt in enumerate(prompts)}
            for index, row in self._run(rows, {"sampling": sampling}, ["out_token_ids"]):
                texts[members[index]] = text = self._answer(row["out_token_ids"], until)
                self.cache_hook.add_partial("generate_until", requests[members[index]].args, text)
        return texts

    def _answer(self, tokens: list[int], until: list[str]) -> str:
        ends = [at for at, token in enumerate(tokens) if token == self._think_end]
        text = self.tokenizer.decode(tokens[ends[-1] + 1 :] if ends else tokens, skip_special_tokens=True)
        if isinstance(self._think_end, int):
            return model_utils.postprocess_generated_text(text.lstrip(), until, None)
        return model_utils.postprocess_generated_text(text, until, self._think_end)

    def _sampling(self, options: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The section `sampling` for the harness's `generation_kwargs`, and their stop strings."""
        keys = dict(model_utils.normalize_gen_kwargs(options, _DEFAULT_NEW_TOKENS))
        until, samples = [text for text in keys.pop("until") if text], keys.pop("do_sample")
        keys |= {"max_new_tokens": keys.pop("max_gen_toks"), "temperature": keys.get("temperature", float(samples))}
        if keys.get("num_beams") == 1:
            del keys["num_beams"]
        if unknown := [key for key in keys if key not in Sampling.model_fields or key == "n"]:
            raise JobError(f"generation_kwargs: rowmill has no {unknown[0]}. Remove it.")
        # Stop strings are looked for in text without special tokens, so those stop by their ids.
        ids = self.tokenizer.convert_tokens_to_ids([end for end in until if end in self.tokenizer.all_special_tokens])
        stops = {"stop": until if self._think_end is None else [], "stop_token_ids": ids}
        return {"seed": self._job.sampling.seed, "reasoning": False} | keys | stops, until

    def _run(
        self, rows: dict[int, dict[str, Any]], settings: dict[str, Any], columns: list[str]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Run a job on `rows`, and yield every row's key with its result `columns`, in any order."""
        # Rows that share a prefix then lie in one part.
        left = [rows[at] | {"at": at} for at in sorted(rows, key=lambda at: rows[at]["prompt"])]
        job = {"model": self._job.model, "hardware": self._job.hardware, "prompt": {"tokens_column": "prompt"}}
        job["input"] = {"id_column": "at", "keep_columns": ["at"]}
        size = _FIRST_ROUND_ROWS if self.cache_hook.dbdict is not None else len(left)
        while left:
            started, batch, left = time.monotonic(), left[:size], left[size:]
            with _only_gpu(self._gpu):
                result = self._engine.run(job | settings, data=pa.Table.from_pylist(batch))
            size *= 2 if time.monotonic() - started < _ROUND_SECONDS / 2 else 1
            done = result.table(["at", "out_error", *columns]).to_pylist()
            yield from ((row["at"], row) for row in done if not row["out_error"])
            if errors := [row["out_error"] for row in done if row["out_error"]]:
                raise RunError(f"{len(errors):,} requests failed; the first with {errors[0]}")


@contextmanager
def _only_gpu(index: int | None) -> Iterator[None]:
    """Show workers that start within this block only the visible GPU with this index. None changes nothing."""
    name = "CUDA_VISIBLE_DEVICES"
    before = os.environ.get(name)
    if index is not None:
        if before is not None and index >= len(before.split(",")):
            raise JobError(f"--device: {name} leaves no cuda:{index}. Choose another.")
        os.environ[name] = before.split(",")[index] if before else str(index)
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})


def main() -> int:
    start_logging(verbose=False, as_json=False)
    try:
        cli_evaluate()
    except RowmillError as error:
        log_line("ERROR", str(error), "error: ")
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
