"""Classes of requests: what each tells the router, and how soon it must be answered."""

from collections.abc import Callable

import msgspec

# The default objective. A request may take this long before its first token and again after it, on top of its work.
SLACK_S = 1.0
TOKEN_S = 0.05


class RequestClass(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str = ""  # Also the name of its objective. Empty outside a mix.
    priority: int = 0
    tenant: str | None = None
    ttft_s: float | None = None  # None, here and in `tpot_s`: the default objective.
    tpot_s: float | None = None
    sends_objective: bool = True  # False: `ttft_s` and `tpot_s` judge it, and the router is not told.
    time_scale: float = 1  # Multiplies every fixed time of the objective, for engines that are so much slower.

    def ttft_limit_s(self, prompt_tokens: int, cold_prefill_s: Callable[[int], float]) -> float:
        if self.ttft_s is None:
            return self.time_scale * SLACK_S + 2 * cold_prefill_s(prompt_tokens)
        return self.time_scale * self.ttft_s

    def decode_limit_s(self, output_tokens: int) -> float:
        """The time allowed from the first token to the last."""
        if self.tpot_s is None:
            return self.time_scale * (SLACK_S + TOKEN_S * output_tokens)
        return self.time_scale * self.tpot_s * output_tokens

    def headers(self) -> dict[str, str]:
        headers = {}
        if self.name:
            headers["x-llm-d-inference-objective"] = self.name
        if self.tenant:
            headers["x-llm-d-inference-fairness-id"] = self.tenant
        for name, seconds in ("x-llm-d-slo-ttft-ms", self.ttft_s), ("x-llm-d-slo-tpot-ms", self.tpot_s):
            if self.sends_objective and seconds is not None:
                headers[name] = str(round(1000 * self.time_scale * seconds))
        return headers


UNCLASSED = RequestClass()
