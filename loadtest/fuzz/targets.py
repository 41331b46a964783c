"""Each target draws one case from a random source, and raises if a parser gets it wrong."""

from collections.abc import Callable
from random import Random

from loadtest.fuzz import bodies, histories, metric_lines, wire

TARGETS: dict[str, Callable[[Random], None]] = {
    "lane": wire.lane,
    "frames": wire.broken_frames,
    "chunks": wire.chunks,
    "uploads": wire.uploads,
    "requests": bodies.requests,
    "histories": histories.conversation,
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
