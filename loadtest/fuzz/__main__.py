"""`python -m loadtest.fuzz`."""

import logging
import random
import time
import traceback

from loadtest.arguments import run_module
from loadtest.fuzz.targets import TARGETS, run_case


def fuzz(*targets: str, seconds: float = 10, seed: int | None = None) -> None:
    """Checks the picker's own parsers on generated input.

    Parameters
    ----------
    targets
        Any of lane, frames, chunks, uploads, compressed, requests, histories, rewrite, responses, usage-options,
        usage-events, metrics, kv-batches, kv-tracking, traceparent, times, model-lists, drains, databases, urls and
        xds. Default: all.
    seconds
        For each target. At least one case runs.
    seed
        Of the first case; the next ones count up from it. Default: random.
    """
    if unknown := set(targets).difference(TARGETS):
        raise SystemExit(f"No such target: {', '.join(sorted(unknown))}. Use any of: {', '.join(TARGETS)}.")
    if not __debug__:
        raise SystemExit("The checks are assertions, so run Python without -O.")
    logging.getLogger().addHandler(logging.NullHandler())  # Bad input is logged, and nearly all of this is bad.
    first = random.randrange(10**9) if seed is None else seed
    passed = [_run(target, first, seconds) for target in targets or TARGETS]
    raise SystemExit(0 if all(passed) else 1)


def _run(target: str, first_seed: int, seconds: float) -> bool:
    deadline_s = time.monotonic() + seconds
    cases = 0
    while not cases or time.monotonic() < deadline_s:
        try:
            run_case(target, first_seed + cases)
        except Exception:
            traceback.print_exc()
            print(f"{target}: FAILED after {cases} good cases")
            return False
        cases += 1
    print(f"{target}: {cases} cases from seed {first_seed} passed")
    return True


if __name__ == "__main__":
    run_module("loadtest.fuzz", fuzz)
