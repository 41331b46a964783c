"""When a client gives up and tries again, by the rules of the official Python SDKs (openai 3.77, anthropic 2.25)."""

from dataclasses import dataclass
from random import Random
from typing import Literal

SdkName = Literal["openai", "anthropic"]

DEFAULT_TIMEOUT_S = 600.0
DEFAULT_RETRIES = 2
_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 8.0
_JITTER = 0.25
_OPENAI_MAX_RETRY_AFTER_S = 120  # Asked to wait longer, OpenAI's SDK gives up. Anthropic's waits.


@dataclass(frozen=True, slots=True)
class Failure:
    """How one attempt went wrong."""

    error: str
    status: int | None = None  # None: no response headers came. 200: the stream broke or fell silent.
    retry_after_s: float | None = None
    should_retry: bool | None = None  # From `x-should-retry`.


@dataclass(frozen=True)
class Sdk:
    name: SdkName = "openai"
    timeout_s: float = DEFAULT_TIMEOUT_S  # For each read, so it bounds a silence and not the whole request.
    retries: int = DEFAULT_RETRIES
    retries_streams: bool = False  # The SDKs do not once a stream has begun, but agents built on them do.

    @property
    def timeout_error(self) -> str:
        return f"timed out after {self.timeout_s:g} s of silence"

    def headers(self, retries_taken: int) -> dict[str, str]:
        timeout = str(float(self.timeout_s))
        headers = {"x-stainless-retry-count": str(retries_taken), "x-stainless-read-timeout": timeout}
        if self.name == "anthropic":
            headers["x-stainless-timeout"] = timeout
        return headers

    def retry_delay_s(self, failure: Failure, retries_taken: int, rng: Random) -> float | None:
        """None: the client gives up."""
        if retries_taken >= self.retries or not self._is_retried(failure):
            return None
        asked_s = failure.retry_after_s or 0
        if asked_s > _OPENAI_MAX_RETRY_AFTER_S and self.name == "openai":
            return None
        if asked_s > 0:
            return asked_s
        doublings = min(retries_taken, 10)  # More would only overflow.
        return min(_FIRST_BACKOFF_S * 2.0**doublings, _MAX_BACKOFF_S) * (1 - _JITTER * rng.random())

    def _is_retried(self, failure: Failure) -> bool:
        if failure.status is None:
            return True
        if failure.status == 200:
            return self.retries_streams
        if failure.should_retry is not None:
            return failure.should_retry
        return failure.status in (408, 409, 429) or failure.status >= 500
