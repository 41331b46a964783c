"""Whether spans are sent, by the standard `OTEL_*` variables. It imports nothing of OpenTelemetry.

The SDK reads the other variables itself: the collector's address and credentials, the sampler and the resource.
"""

import logging
import re
from collections.abc import Mapping

from epp.config.options import Tracing

PROTOCOLS = ("grpc", "http/protobuf")

log = logging.getLogger(__name__)


def tracing_from(environment: Mapping[str, str]) -> Tracing | None:
    """None unless a collector is named. Platforms inject these variables, so a bad one must not stop start-up."""
    variables = {name: value.strip() for name, value in environment.items() if value.strip()}
    try:
        return _read(variables)
    except ValueError as cause:
        log.error("Tracing is off: %s", cause)
        return None


def _read(variables: Mapping[str, str]) -> Tracing | None:
    def otlp(setting: str) -> str | None:
        return variables.get(f"OTEL_EXPORTER_OTLP_TRACES_{setting}") or variables.get(f"OTEL_EXPORTER_OTLP_{setting}")

    def positive(name: str, default: int) -> int:
        written = variables.get(name, str(default))
        if re.fullmatch("[0-9]{1,9}", written) and int(written):
            return int(written)
        log.warning("%s is %r, and not a whole number above 0. Using %d", name, written, default)
        return default

    exporters = {name.strip() for name in variables.get("OTEL_TRACES_EXPORTER", "").lower().split(",")} - {""}
    if variables.get("OTEL_SDK_DISABLED", "").lower() == "true" or "none" in exporters:
        return None
    if exporters and "otlp" not in exporters:
        raise ValueError(f"OTEL_TRACES_EXPORTER is {variables['OTEL_TRACES_EXPORTER']!r}, and only otlp is supported")
    if not otlp("ENDPOINT"):
        if exporters:
            raise ValueError("OTEL_TRACES_EXPORTER is set, but no collector is named in OTEL_EXPORTER_OTLP_ENDPOINT")
        return None
    usual = Tracing()
    protocol = (otlp("PROTOCOL") or usual.protocol).lower()
    if protocol not in PROTOCOLS:
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}. Use {' or '.join(PROTOCOLS)}")
    queued = positive("OTEL_BSP_MAX_QUEUE_SIZE", usual.max_queued_spans)
    batch = positive("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", usual.max_batch_spans)
    return Tracing(protocol, queued, min(batch, queued), positive("OTEL_BSP_SCHEDULE_DELAY", usual.batch_delay_ms))
