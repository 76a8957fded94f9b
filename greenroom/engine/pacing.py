"""Fits the token budget to the device: 2,048 tokens take milliseconds on a GPU, and seconds on two cores."""

TARGET_SECONDS = 0.5
SCORING_TARGET_SECONDS = 0.25  # the step that ends a prompt with logprobs also hands them all over
FIRST_BUDGET = 256
LEAST_PREFILL = 32


class Pacer:
    def __init__(self, max_tokens: int, target_seconds: float = TARGET_SECONDS) -> None:
        self._target_seconds = target_seconds
        self._max_tokens = max_tokens
        self._affordable = min(FIRST_BUDGET, max_tokens)
        self._least_seconds_per_token = 0.0

    def budget(self, running: int) -> int:
        return min(self._max_tokens, max(self._affordable, running + LEAST_PREFILL))

    def least_seconds(self, tokens: int) -> float:
        """A time that a step of this size is unlikely to beat."""
        return tokens * self._least_seconds_per_token

    def observe(self, tokens: int, seconds: float) -> None:
        if 2 * tokens >= self._affordable or seconds > self._target_seconds:  # a small step shows only the fixed cost
            per_token = max(seconds, 1e-9) / tokens
            self._affordable = max(1, min(self._max_tokens, int(self._target_seconds / per_token)))
            self._least_seconds_per_token = min(per_token, self._least_seconds_per_token or per_token)
