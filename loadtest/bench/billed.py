"""Turns on all that a fleet which bills its tenants would, and checks afterwards that it was on."""

import asyncio
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
import httpx
from prometheus_client.parser import text_string_to_metric_families

from epp.config.options import LOOPBACK
from epp.dataplane.auth.keys import hash_of
from loadtest.bench.wire import API_KEY, RequestFailed

SPAN_DELAY_MS = 200  # With the default of 5 s, spans could be sent after the measuring has ended.
CHECK_TIMEOUT_S = 20


def billing_settings(folder: Path) -> dict[str, Any]:
    keys = folder / "keys.yaml"
    keys.write_text(json.dumps({"version": 1, "keys": [{"name": "bench", "sha256": hash_of(API_KEY)}]}))
    tenant = {"name": "bench", "nominal": "1T", "budget": {"tokens": "1000T", "per": "month"}}
    return {"apiKeysFile": str(keys), "tenants": [tenant]}


@contextmanager
def discarding_collector() -> Iterator[dict[str, str]]:
    """Takes spans by OTLP without parsing them. Gives the environment of a process that sends it all of its own."""
    export: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(lambda request, context: b"")
    service = grpc.method_handlers_generic_handler(
        "opentelemetry.proto.collector.trace.v1.TraceService", {"Export": export}
    )
    with ThreadPoolExecutor(1) as thread:
        server = grpc.server(thread, [service])
        port = server.add_insecure_port(f"{LOOPBACK}:0")
        server.start()
        try:
            yield {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")} | {
                "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{LOOPBACK}:{port}",
                "OTEL_BSP_SCHEDULE_DELAY": str(SPAN_DELAY_MS),
                "no_proxy": LOOPBACK,
            }
        finally:
            server.stop(0).wait()


async def check_billed(admin_port: int, metrics_port: int, finished: int) -> None:
    """Each finished request must have exact usage under the key, and a span. Of endless streams, one is enough."""
    wanted = max(1, finished)
    async with httpx.AsyncClient(trust_env=False) as client:
        for _ in range(2 * CHECK_TIMEOUT_S):
            rows = (await client.get(f"http://{LOOPBACK}:{admin_port}/api/usage")).json()["rows"]
            page = (await client.get(f"http://{LOOPBACK}:{metrics_port}/metrics")).text
            exact = sum(row["requests"] - row["estimated_requests"] for row in rows if row["key"])
            samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
            spans = sum(s.value for s in samples if s.name == "epp_spans_total" and s.labels["result"] == "exported")
            if exact >= finished and spans >= wanted:
                return
            await asyncio.sleep(0.5)
    raise RequestFailed(f"of {finished} requests, {exact} have exact usage and {spans:.0f} a span")
