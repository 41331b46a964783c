"""Each target draws one case from a random source, and raises if a parser gets it wrong."""

from collections.abc import Callable
from random import Random

from loadtest.fuzz import bodies, metric_lines, wire

TARGETS: dict[str, Callable[[Random], None]] = {
    "lane": wire.lane,
    "frames": wire.broken_frames,
    "chunks": wire.chunks,
    "requests": bodies.requests,
    "rewrite": bodies.rewrite,
    "responses": bodies.responses,
    "metrics": metric_lines.metrics,
}


def run_case(target: str, seed: int) -> None:
    try:
        TARGETS[target](Random(seed))
    except Exception as failure:
        failure.add_note(f"Replay it with: python -m loadtest.fuzz {target} --seed {seed} --seconds 0")
        raise
