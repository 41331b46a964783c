"""`python -m loadtest.soak`."""

import sys
from typing import Annotated

import cyclopts
import uvloop

from loadtest.options import ABOVE_ZERO
from loadtest.processes import exit_on_sigterm
from loadtest.soak.run import Soak


def main(*, minutes: Annotated[float, ABOVE_ZERO] = 30, seed: int = 0, rate: Annotated[float, ABOVE_ZERO] = 10) -> None:
    """Soak the picker behind Envoy, on loopback. Exits with 1 if a check fails.

    Parameters
    ----------
    minutes
        How long to send traffic.
    seed
        Fixes the requests and the order of the faults, though not how the two interleave.
    rate
        Requests a second.
    """
    exit_on_sigterm()
    try:
        findings = uvloop.run(Soak(60 * minutes, seed, rate).run())
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    print(findings.report())
    sys.exit(f"The soak failed with --seed {seed}." if findings.problems else 0)


if __name__ == "__main__":
    cyclopts.run(main)
