"""How many tokens a step may have: halved when one runs out of memory, and raised again as rows finish."""


class TokenBudget:
    def __init__(self, most: int) -> None:
        self._most = most
        self.restore()

    def restore(self) -> None:
        self.tokens = self._most
        # A failed step costs the whole cache, so each raise that fails makes the next wait for twice as many rows.
        self._patience, self._finished, self._raised = 1, 0, False

    def halve(self, failed_tokens: int) -> None:
        self._patience *= 2 if self._raised else 1
        self.tokens, self._finished, self._raised = failed_tokens // 2, 0, False

    def note_finished_row(self) -> None:
        self._finished += 1
        if self._finished < self._patience:
            return
        self._finished = 0
        if self.tokens < self._most:
            self.tokens, self._raised = min(self._most, 2 * self.tokens), True
