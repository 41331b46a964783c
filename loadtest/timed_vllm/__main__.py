"""`python -m loadtest.timed_vllm`: timed vLLM servers, until Ctrl-C."""

import signal
from contextlib import suppress

from epp.cli.parameters import PortNumber
from loadtest.arguments import run_module
from loadtest.engine.profile_files import DEFAULT_ENGINE, read_profile
from loadtest.harness.processes import exit_on_sigterm
from loadtest.model_server.server import DEFAULT_MODEL
from loadtest.timed_vllm.install import Installation
from loadtest.timed_vllm.servers import timed_vllm


def main(*ports: PortNumber, model: str = DEFAULT_MODEL, engine: str = DEFAULT_ENGINE) -> None:
    """Run a real vLLM server with no GPU on each loopback port, and print its address once all are ready.

    Parameters
    ----------
    ports
        0 is any free one.
    model
        The name that they serve.
    engine
        8b-h100, 70b-4xa100, or a YAML file of your own constants. It sets their pace and the size of their cache.
    """
    profile = read_profile(engine)
    exit_on_sigterm()
    with suppress(KeyboardInterrupt), timed_vllm(Installation.in_user_cache(), ports or [0], profile, model) as fleet:
        print(*fleet.addresses, sep="\n", flush=True)
        signal.pause()


if __name__ == "__main__":
    run_module("loadtest.timed_vllm", main)
