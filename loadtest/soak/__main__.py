"""`python -m loadtest.soak`."""

import asyncio
import signal
import sys
from typing import Annotated

import uvloop

from loadtest.arguments import ABOVE_ZERO, run_module
from loadtest.soak.checks import Findings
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
    try:
        findings = uvloop.run(_until_sigterm(Soak(60 * minutes, seed, rate)))
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit("Interrupted.")
    print(findings.report())
    sys.exit(f"The soak failed with --seed {seed}." if findings.problems else 0)


async def _until_sigterm(soak: Soak) -> Findings:
    """By cancelling, since an exception raised in whichever task is running would cut the clean-up short."""
    running = asyncio.create_task(soak.run())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
    return await running


if __name__ == "__main__":
    run_module("loadtest.soak", main)
