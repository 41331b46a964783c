"""The time that a request spends in vLLM's API server, where no gauge or counter shows it."""

import math

from loadtest.engine.model import Profile


class ApiServer:
    """One thread renders and tokenizes each whole prompt in turn, however much of it is cached."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._free_at_s = -math.inf

    def receive(self, prompt_tokens: int, now_s: float) -> float:
        """Gives the time at which the request joins the engine's queue."""
        self._free_at_s = max(self._free_at_s, now_s) + self._profile.api_server_s(prompt_tokens)
        return self._free_at_s
