"""The headers that we read a value from: trace context against W3C's rules, and times against a busy router."""

import re
from functools import cache
from random import Random

from msgspec.structs import replace
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from epp.config.options import Tracing
from epp.dataplane.extproc import headers as names
from epp.dataplane.local_replies import refused
from epp.telemetry.tracing.tracer import Tracer
from loadtest.fuzz.inputs import damaged
from loadtest.fuzz.routers import SmallRouter
from routing.model.load import Load
from routing.model.outcome import Outcome, Refusal, Usage
from routing.model.prompt import Chain
from routing.scheduling.reservation import Reservation

_TIMES = "0 -1 1 30 600 250.5 1e-320 5e-324 1e-9 1e18 1.7e308 1e999 nan inf None NOT_GIVEN 1,1 1_0 ٣ 0x10 5s".split()  # noqa: SIM905
_POOLS: list[dict[str, object]] = [
    {},
    {"limits": {"maxConcurrentRequests": 1}},
    {"traffic": {"algorithm": "Scored"}},
    {"queue": {"flowControl": True}},
]


@cache
def _tracer() -> Tracer:
    return Tracer(Tracing(), InMemorySpanExporter(), lambda: 0)


def traceparent(rng: Random) -> None:
    ids = [rng.choice(["0" * size, *[rng.randbytes(size // 2).hex()] * 5]) for size in (32, 16)]
    header = "-".join([rng.choice(["00", "00", "00", "01", "ff"]), *ids, rng.choice(["00", "01", "03", "ff"])])
    header = rng.choice([header, header, header.upper(), f"{header}-later", f"{header},{header}", f" {header}\t"])
    if rng.random() < 0.5:  # No proxy lets a line end through.
        header = damaged(header.encode(), rng).replace(b"\n", b"").decode(errors="replace")
    trace = _tracer().begin({"traceparent": header})
    assert (trace.parent_id and (trace.trace_id, trace.parent_id)) == _ids_in(header), header
    assert _ids_in(trace.traceparent) == (trace.trace_id, trace.span_id), header


def _ids_in(header: str) -> tuple[int, int] | None:
    fields = header.strip(" \t").split("-")
    if [len(field) for field in fields[:4]] != [2, 32, 16, 2] or not re.fullmatch("[0-9a-f]+", "".join(fields[:4])):
        return None
    if fields[0] == "ff" or (fields[0] == "00" and fields[4:]):
        return None
    trace_id, parent_id = int(fields[1], 16), int(fields[2], 16)
    return (trace_id, parent_id) if trace_id and parent_id else None


def times(rng: Random) -> None:
    """Whatever objectives and timeouts clients give, each request is decided once, and each refusal can be written."""
    small = SmallRouter(rng, 2, **rng.choice(_POOLS))
    decisions: list[Reservation | Refusal] = []
    running: list[Reservation] = []

    def decided(decision: Reservation | Refusal) -> None:
        decisions.append(decision)
        if isinstance(decision, Reservation):
            running.append(decision)
        else:
            refused(decision, request)

    def end_one() -> None:
        reservation = running.pop(0)
        reservation.first_token()
        small.advance(rng.choice([0.01, 2]))
        reservation.release(Outcome(200, True, Usage(5000, 100), streamed_events=100))

    for _ in range(requests := 20):
        for endpoint in small.pool.endpoints.values():
            small.pool.scraped(endpoint, Load(rng.choice([0, 9]), len(endpoint.attempts), kv_cache_tokens=20_000))
        given = rng.sample([*names.TTFT_MS, *names.TPOT_MS, *names.TIMEOUT_S], rng.randrange(4))
        request = names.request_from({name: rng.choice(_TIMES) for name in given})
        prompt = Chain.empty().extended([rng.randbytes(20_000)]).prompt(None)
        request = replace(request, model="m", prompt=prompt, streamed=True)
        small.router.submit(request, decided)
        small.advance(rng.choice([0, 0.1, 5]))
        if running and rng.random() < 0.4:
            end_one()
    for _ in range(requests):
        while running:
            end_one()
        small.advance(600)
    assert len(decisions) == requests
