"""The headers and metadata that the endpoint picker protocol and the Go EPP give a meaning."""

import math
import uuid
from collections.abc import Mapping, Sequence

from google.protobuf.struct_pb2 import Value
from msgspec.structs import replace

from epp.dataplane.bodies.apis import may_store, stored_response_id
from epp.dataplane.extproc.ext_proc_pb2 import HttpHeaders, ProcessingRequest
from epp.dataplane.local_replies import DROPPED_REASON
from routing.model.address import canonical
from routing.model.request import DEFAULT_TENANT, Request

LB_NAMESPACE = "envoy.lb"
DESTINATION = "x-gateway-destination-endpoint"
SERVED = "x-gateway-destination-endpoint-served"
SUBSET = "x-gateway-destination-endpoint-subset"
PREFILLER = "x-prefiller-host-port"
ENCODERS = "x-encoder-hosts-ports"
KV_CACHE_SOURCE = "x-kv-cache-source-host-port"
SESSION_ID = "x-session-id"
RANK_ADDRESS = "x-data-parallel-host-port"
RANK = "x-data-parallel-rank"
RANKS = "x-epp-ranks"  # For an Envoy of ours: the rank at each address of the destination, or nothing, with commas.
POOL = "x-epp-pool"
ENVOY_TOKEN = "x-epp-token"  # The gateway's Envoy shows it, since other users of the machine can call our port too.
SERVER_NAME = "x-epp-server-name"  # For the Envoy of `epp render envoy`: the SNI, and the name to verify.
TLS_CLUSTER_SUFFIX = "-tls"  # That Envoy has a cluster for each pool with TLS, which POOL names.
UPSTREAM_NAMESPACE = "epp.upstream"  # Metadata that only an Envoy of ours takes, and never sends back.
MODEL_NAME = "x-gateway-model-name"
MAX_RETRIES = "x-envoy-max-retries"  # Past the end of our list, Envoy would try any endpoint of the pool.
RETRY_ON = "x-envoy-retry-on"
RETRIABLE_STATUS_CODES = "x-envoy-retriable-status-codes"
FIRST_BYTE_TIMEOUT_MS = "x-envoy-upstream-rq-per-try-timeout-ms"
# An Envoy that we configured has a filter chain of this name, and reports it. Any client could send a header.
OWN_FILTER_CHAIN = "inference-picker"
FILTER_CHAIN_ATTRIBUTE = "xds.filter_chain_name"
# Metadata from such an Envoy: ADDRESS=STATUS for each attempt that got 400 or more.
ERROR_STATUSES = "x-epp-error-statuses"
RETRIES_NAMESPACE = "epp.retries"  # Metadata that only Envoy reads. `envoy.lb` comes back with every token.
# On a response it asks for a second pass. In that namespace, and then on the request, it holds the token.
SECOND_PASS = "x-epp-second-pass"
SECOND_PASS_PATH = "/_second_pass"
REQUEST_ID = "x-request-id"
TEST_SELECTION = "test-epp-endpoint-selection"
TEST_SERVED = "x-conformance-test-served-endpoint"
_FILTER_NAME = "envoy.filters.http.ext_proc"  # Envoy files attributes under it, whatever the filter is called.
MAX_NAME_CHARACTERS = 1024  # A tenant and a model are sent to other replicas, and remembered there.

# The current spelling, then the older one.
OBJECTIVE = ("x-llm-d-inference-objective", "x-gateway-inference-objective")
TENANT = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
MODEL_REWRITE = ("x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite")
TTFT_MS = ("x-llm-d-slo-ttft-ms", "x-slo-ttft-ms")
TPOT_MS = ("x-llm-d-slo-tpot-ms", "x-slo-tpot-ms")
# The official SDKs say when they give up: in Python after a silence, and elsewhere on the whole request.
TIMEOUT_S = ("x-stainless-read-timeout", "x-stainless-timeout")
_SESSION = (SESSION_ID, "x-claude-code-session-id", "session-id", "session_id")  # The last two are Codex's.
_WISHES = frozenset((*_SESSION, *MODEL_REWRITE, *OBJECTIVE, *TTFT_MS, *TPOT_MS, *TIMEOUT_S))
# A proxy or a sidecar would obey these, so a client's copy must never travel on.
STEERING = (
    DESTINATION,
    SERVED,
    SUBSET,
    POOL,
    SERVER_NAME,
    ENVOY_TOKEN,
    SECOND_PASS,
    RANKS,
    PREFILLER,
    RANK_ADDRESS,
    ENCODERS,
    KV_CACHE_SOURCE,
)
LATENCY_TARGETS = (*TTFT_MS, *TPOT_MS)
CONTROL = frozenset((*STEERING, *OBJECTIVE, *TENANT, *MODEL_REWRITE, *LATENCY_TARGETS, DROPPED_REASON))


def read_headers(message: HttpHeaders) -> dict[str, str]:
    """Envoy fills `raw_value`; agentgateway puts pseudo-headers in `value`."""
    headers: dict[str, str] = {}
    for header in message.headers.headers[:]:  # A slice is made in one call, and is quicker to walk.
        name = header.key.lower()
        value = (header.raw_value or header.value).decode("utf-8", "replace")
        headers[name] = f"{headers[name]}{'; ' if name == 'cookie' else ','}{value}" if name in headers else value
    return headers


def path_of(headers: dict[str, str]) -> str:
    return headers.get(":path", "").partition("?")[0].rstrip("/")


def is_compressed(headers: Mapping[str, str]) -> bool:
    """SGLang has a header of its own for it."""
    return headers.get("content-encoding", "").lower() not in ("", "identity") or "x-body-compressed" in headers


def opens_websocket(request: Request) -> bool:
    """A proxy that has taken the offer never ends the body. One that has not passes on a request like any other."""
    if "websocket" not in request.headers.get("upgrade", "").lower():
        return False
    return not request.bodyless or request.path.endswith("/responses")


def request_in(message: ProcessingRequest, tenant_headers: Sequence[str]) -> Request:
    """All that the request's headers message tells."""
    headers = message.request_headers
    subset = subset_hint(message)
    source = None
    own_envoy = False
    if _FILTER_NAME in (attributes := message.attributes):  # Those that the filter's `request_attributes` lists.
        reported = attributes[_FILTER_NAME].fields
        source = reported["source.address"].string_value.rpartition(":")[0].strip("[]")
        own_envoy = reported[FILTER_CHAIN_ATTRIBUTE].string_value == OWN_FILTER_CHAIN
    return request_from(read_headers(headers), headers.end_of_stream, subset, source, tenant_headers, own_envoy)


def request_from(
    headers: dict[str, str],
    bodyless: bool = False,
    subset: frozenset[str] | None = None,
    source: str | None = None,
    tenant_headers: Sequence[str] = TENANT,
    own_envoy: bool = False,
) -> Request:
    get = headers.get
    path = path_of(headers)
    request = Request(
        id=get(REQUEST_ID) or str(uuid.uuid4()),
        path=path,
        headers=headers,
        bodyless=bodyless,
        may_store=may_store(path),
        subset=subset,
        own_envoy=own_envoy,
        # Only the last entry of x-forwarded-for is the proxy's own word; the client can write the others.
        source_address=source or get("x-forwarded-for", "").rpartition(",")[2].strip() or None,
        previous_response_id=stored_response_id(path),
        tenant=_first(headers, tenant_headers, DEFAULT_TENANT)[:MAX_NAME_CHARACTERS],
    )
    if _WISHES.isdisjoint(headers):
        return request
    return replace(
        request,
        session=_first(headers, _SESSION) or None,
        engine_session=get(SESSION_ID) or None,
        model_override=_first(headers, MODEL_REWRITE)[:MAX_NAME_CHARACTERS] or None,
        objective=_first(headers, OBJECTIVE) or None,
        ttft_objective_s=_seconds(_first(headers, TTFT_MS), 0.001),
        tpot_objective_s=_seconds(_first(headers, TPOT_MS), 0.001),
        timeout_s=_seconds(_first(headers, TIMEOUT_S), 1),
    )


def _first(headers: Mapping[str, str], spellings: Sequence[str], otherwise: str = "") -> str:
    for name in spellings:
        if headers.get(name):
            return headers[name]
    return otherwise


def _seconds(written: str, unit_s: float) -> float | None:
    """What is not a time above 0 says nothing. An SDK with no timeout sends `NOT_GIVEN` or `None`."""
    try:
        seconds = unit_s * float(written or 0)
    except ValueError:
        return None
    return seconds if 0 < seconds < math.inf else None


def subset_hint(message: ProcessingRequest) -> frozenset[str] | None:
    hint = _metadata(message, "envoy.lb.subset_hint", SUBSET)
    if hint is None:
        return None
    return addresses_in(",".join([hint.string_value, *(item.string_value for item in hint.list_value.values)]))


def addresses_in(comma_list: str) -> frozenset[str]:
    return frozenset(filter(None, map(canonical, comma_list.split(","))))


def served_endpoint(message: ProcessingRequest) -> str | None:
    served = _metadata(message, LB_NAMESPACE, SERVED)
    return canonical(served.string_value) if served and served.string_value else None


def error_statuses(message: ProcessingRequest) -> dict[str, int | None]:
    """By address."""
    written = _metadata(message, LB_NAMESPACE, ERROR_STATUSES)
    pairs = (pair.rpartition("=") for pair in written.string_value.split(",")) if written else ()
    return {canonical(address): int(status) for address, _, status in pairs if status.isdecimal()}


def response_code_details(message: ProcessingRequest) -> str:
    """Envoy's words for who made the response, where the filter's `response_attributes` lists them."""
    if _FILTER_NAME not in (attributes := message.attributes):
        return ""
    return attributes[_FILTER_NAME].fields["response.code_details"].string_value


def _metadata(message: ProcessingRequest, namespace: str, key: str) -> Value | None:
    namespaces = message.metadata_context.filter_metadata
    return namespaces[namespace].fields.get(key) if namespace in namespaces else None
