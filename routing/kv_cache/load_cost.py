"""Learns what it costs to load a cached token from outside the GPU, against the cost of computing one.

A first token's time is taken to be a sum: the prefill's work, tokenizing the whole prompt, and each source's load.
"""

from collections.abc import Mapping

from routing.model.hit import Source

FIRST_GUESS_WORK_S = 25e-6  # An 8B model on an H100.
FIRST_GUESS_TOKENIZING_S = 2.5e-6
# That model's 128 KiB a token at 32 GB/s over PCIe, at 25 GB/s over the network, and at 8 GB/s from disks.
FIRST_GUESS_LOAD_S = {Source.CPU: 4e-6, Source.PEER: 5e-6, Source.STORAGE: 16e-6}
LEARNING_RATE = 0.3
MAX_ERROR = 2.0  # A larger one says more of a wrong prediction of the hit, or of a stall, than of the costs.


class LoadCost:
    def __init__(self) -> None:
        self._work_s = FIRST_GUESS_WORK_S
        self._tokenizing_s = FIRST_GUESS_TOKENIZING_S
        self._load_s = dict(FIRST_GUESS_LOAD_S)

    def work(self, source: Source) -> float:
        """For one token, in the unit of `prefill_work`."""
        return self._load_s[source] / self._work_s

    def observe(self, ttft_s: float, work: float, tokens: float, loaded_tokens: Mapping[Source, float]) -> None:
        """Of a request that had its engine to itself. Each cost takes its share of the error, so all stay positive."""
        work_s = work * self._work_s
        tokenizing_s = tokens * self._tokenizing_s
        loads_s = {source: loaded * self._load_s[source] for source, loaded in loaded_tokens.items()}
        expected_s = work_s + tokenizing_s + sum(loads_s.values())
        step = min(MAX_ERROR, max(1 / MAX_ERROR, ttft_s / expected_s)) ** LEARNING_RATE
        self._work_s *= step ** (work_s / expected_s)
        self._tokenizing_s *= step ** (tokenizing_s / expected_s)
        for source, load_s in loads_s.items():
            self._load_s[source] *= step ** (load_s / expected_s)
