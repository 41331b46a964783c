"""Envoy's configuration, as plain data: the parts that the gateway and `epp render envoy` share."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from epp.config.scrape import AppProtocol
from epp.dataplane.extproc import headers as names
from epp.dataplane.local_replies import error
from routing.model.address import split_address

Json = dict[str, Any]
BodyMode = Literal["FULL_DUPLEX_STREAMED", "BUFFERED", "NONE"]

PICKER = "_picker"  # No pool can have this name.
EXT_PROC = "envoy.filters.http.ext_proc"
# Engines also have routes that load adapters, reset caches or put them to sleep.
INFERENCE_PATHS = (
    r"/v1/(models|chat/completions(/batch)?|completions|embeddings)|/v2/embed",
    r"/v1/messages(/count_tokens)?",
    r"/v1/responses(/[\w-]+(/cancel|/input_items)?)?",
    r"/v1/audio/(speech|transcriptions|translations)",
    r"/v1/images/(generations|edits)",
    r"(/v[12])?/(rerank|score)|/pooling",
    r"(/v1)?/(classify|tokenize|detokenize)",
)
_SIGNATURES = [
    *("ecdsa_secp256r1_sha256", "ecdsa_secp384r1_sha384", "ecdsa_secp521r1_sha512", "ed25519"),
    *(f"rsa_{padding}_sha{bits}" for padding in ("pss_rsae", "pkcs1") for bits in (256, 384, 512)),
]
# Envoy's default of 1,024 fails requests as `overflow` while the model servers still have room.
_NO_BREAKER = 1_000_000
MAX_CLIENT_CONNECTIONS = 50_000
MAX_HEADERS = 500  # With those that Envoy and the picker add. Envoy's default is 100.


def typed(kind: str, /, **fields: object) -> Json:
    return {"@type": f"type.googleapis.com/envoy.{kind}", **fields}


def extension(name: str, kind: str, **fields: object) -> Json:
    return {"name": name, "typed_config": typed(f"extensions.{kind}", **fields)}


def socket_address(host: str, port: int) -> Json:
    return {"socket_address": {"address": host, "port_value": port}}


def metadata_key(key: str) -> Json:
    return {"key": names.LB_NAMESPACE, "path": [{"key": key}]}


def from_file(path: Path) -> Json:
    return {"path_config_source": {"path": str(path)}}


def load_assignment(name: str, addresses: Iterable[str]) -> Json:
    members = [{"endpoint": {"address": socket_address(*split_address(address))}} for address in addresses]
    return {"cluster_name": name, "endpoints": [{"lb_endpoints": members}]}


def cluster(name: str, protocol: AppProtocol, **fields: object) -> Json:
    limits = dict.fromkeys(("max_connections", "max_pending_requests", "max_requests", "max_retries"), _NO_BREAKER)
    if protocol == "http":
        # vLLM closes a connection that has idled for 5 s, and a request sent at that moment would fail.
        version: Json = {"http_protocol_options": {}}
        common = {"idle_timeout": "4s"}
    else:
        version, common = {"http2_protocol_options": {}}, {}
    options = "extensions.upstreams.http.v3.HttpProtocolOptions"
    return {
        "name": name,
        "connect_timeout": "2s",
        "circuit_breakers": {"thresholds": [limits]},
        "typed_extension_protocol_options": {
            f"envoy.{options}": typed(options, explicit_http_config=version, common_http_protocol_options=common)
        },
        **fields,
    }


def pool_cluster(name: str, protocol: AppProtocol, **members: Any) -> Json:
    """Tries the picker's list in order, reports which endpoint served, and never leaves its own members."""
    fallback = extension("round_robin", "load_balancing_policies.round_robin.v3.RoundRobin")
    policy = extension(
        "envoy.load_balancing_policies.override_host",
        "load_balancing_policies.override_host.v3.OverrideHost",
        override_host_sources=[{"metadata": metadata_key(names.DESTINATION)}],
        selected_host_key=metadata_key(names.SERVED),
        fallback_policy={"policies": [{"typed_extension_config": fallback}]},
    )
    return cluster(name, protocol, load_balancing_policy={"policies": [{"typed_extension_config": policy}]}, **members)


def picker_cluster(address: str, tls: bool = False) -> Json:
    picker = cluster(PICKER, "kubernetes.io/h2c", type="STRICT_DNS", load_assignment=load_assignment(PICKER, [address]))
    picker["dns_lookup_family"] = "V4_PREFERRED"
    if tls:
        context = "transport_sockets.tls.v3.UpstreamTlsContext"
        # As a client, Envoy otherwise stops at TLS 1.2, and at keys on the curve P-256 or in RSA.
        offered = {"tls_maximum_protocol_version": "TLSv1_3", "signature_algorithms": _SIGNATURES}
        common = {"alpn_protocols": ["h2"], "tls_params": offered}
        picker["transport_socket"] = extension("tls", context, common_tls_context=common)
    return picker


def bootstrap(listener: Json, clusters: list[Json]) -> Json:
    connections = extension(
        "envoy.resource_monitors.global_downstream_max_connections",
        "resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig",
        max_active_downstream_connections=MAX_CLIENT_CONNECTIONS,
    )
    return {
        "static_resources": {"listeners": [listener], "clusters": clusters},
        "overload_manager": {"resource_monitors": [connections]},
    }


def forward(max_body_bytes: int, only_if: Json | None = None, **destination: str) -> Json:
    """A route to model servers. Only requests that never reached a server are tried again."""
    retries = {
        "retry_on": "connect-failure,refused-stream,reset-before-request",
        "num_retries": 0,  # The picker raises it to the number of its fallbacks, so Envoy never chooses by itself.
        "retry_back_off": {"base_interval": "0.001s"},
    }
    # Envoy's default timeout of 15 s would cut streams.
    action = {**destination, "timeout": "0s", "retry_policy": retries}
    match = {"prefix": "/", **(only_if or {})}
    return {"match": match, "route": action, "request_body_buffer_limit": max_body_bytes}


def _answer(match: Json, status: int, body: bytes, after_picker: bool = False) -> Json:
    """A route that Envoy answers itself: at once, or if the picker has not."""
    skipped = typed("extensions.filters.http.ext_proc.v3.ExtProcPerRoute", disabled=True)
    content_type = {"header": {"key": "content-type", "value": "application/json"}}
    return {
        "match": match,
        "direct_response": {"status": status, "body": {"inline_string": body.decode()}},
        "response_headers_to_add": [content_type | {"append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}],
        "typed_per_filter_config": {} if after_picker else {EXT_PROC: skipped},
    }


def _refuse_other_paths() -> list[Json]:
    refusal = error(404, "path_not_forwarded", "Only inference paths are forwarded, unless --all-paths is given.")
    # A model's name can hold anything, `..%2F` too, so the picker may answer this but no server ever sees it.
    one_model = {"prefix": "/v1/models/", "headers": [{"name": ":method", "string_match": {"exact": "GET"}}]}
    # Several patterns, since Envoy limits the size of each.
    patterns = [{"safe_regex": {"regex": rf"({path})(\?.*)?"}} for path in INFERENCE_PATHS]
    none_of_them = [{"name": ":path", "string_match": pattern, "invert_match": True} for pattern in patterns]
    return [
        _answer(one_model, refusal.status, refusal.body, after_picker=True),
        _answer({"prefix": "/", "headers": none_of_them}, refusal.status, refusal.body),
    ]


def _refuse_overfull_headers() -> Json:
    """Envoy checks its limits again once the picker has added its headers, and would answer with an empty 500."""
    overfull = "response.code_details == 'header_mutation_result_exceeds_limit'"
    condition = extension("cel", "access_loggers.filters.cel.v3.ExpressionFilter", expression=overfull)
    refusal = error(
        431, "headers_too_large", f"With the gateway's own, there are over {MAX_HEADERS} headers or 60 KiB."
    )
    return {
        "filter": {"extension_filter": condition},
        "status_code": refusal.status,
        "body": {"inline_string": refusal.body.decode()},
        "body_format_override": {
            "text_format_source": {"inline_string": "%LOCAL_REPLY_BODY%"},
            "content_type": "application/json",
        },
    }


def _skipped_on_431(ext_proc: Json) -> Json:
    """Envoy closes the connection right after its 431, which is lost if it must first go to the picker and back."""
    status = {
        "name": "status",
        "typed_config": typed("type.matcher.v3.HttpResponseHeaderMatchInput", header_name=":status"),
    }
    skip = {"action": extension("skip", "filters.common.matcher.action.v3.SkipFilter")}
    matcher = {"matcher_tree": {"input": status, "exact_match_map": {"map": {"431": skip}}}}
    return extension(
        EXT_PROC, "common.matching.v3.ExtensionWithMatcher", extension_config=ext_proc, xds_matcher=matcher
    )


@dataclass(frozen=True, slots=True)
class Listener:
    host: str
    port: int
    body_mode: BodyMode = "FULL_DUPLEX_STREAMED"
    certificate: Path | None = None  # A file that holds Envoy's secret named `public`.
    trusted_proxies: int = 0
    all_paths: bool = False

    def serving(self, routes: list[Json], max_body_bytes: int) -> Json:
        chain: Json = {"filters": [self._connection_manager(routes)]}
        if self.certificate:
            secret = {"name": "public", "sds_config": from_file(self.certificate)}
            context = {"alpn_protocols": ["h2", "http/1.1"], "tls_certificate_sds_secret_configs": [secret]}
            kind = "transport_sockets.tls.v3.DownstreamTlsContext"
            chain["transport_socket"] = extension("tls", kind, common_tls_context=context)
        address = socket_address(self.host, self.port)
        if self.host == "::":
            address["socket_address"]["ipv4_compat"] = True
        # With reuse_port a second gateway would share the port in silence, and take half of the requests.
        listener = {"name": "public", "address": address, "enable_reuse_port": False, "filter_chains": [chain]}
        listener["connection_balance_config"] = {"exact_balance": {}}  # Without it, one worker may accept them all.
        if self.body_mode == "BUFFERED":
            listener["per_connection_buffer_limit_bytes"] = max_body_bytes
        return listener

    def _connection_manager(self, routes: list[Json]) -> Json:
        own_routes = [_answer({"path": "/health"}, 200, b"{}")] + ([] if self.all_paths else _refuse_other_paths())
        host = {
            "name": "models",
            "domains": ["*"],
            "routes": [*own_routes, *routes],
            # The next hop may be another gateway, or a sidecar that would obey these.
            "request_headers_to_remove": [names.POOL, names.DESTINATION],
        }
        stripped = extension(
            "strip",
            "http.early_header_mutation.header_mutation.v3.HeaderMutation",
            mutations=[{"remove": name} for name in (*names.STEERING, *names.MODEL_REWRITE, names.MODEL_NAME)],
        )
        return extension(
            "http",
            "filters.network.http_connection_manager.v3.HttpConnectionManager",
            stat_prefix="public",
            # Proxies in front may speak HTTP/1.0, and send health checks that name no host.
            http_protocol_options={"accept_http_10": True, "default_host_for_http_10": "localhost"},
            common_http_protocol_options={"max_headers_count": MAX_HEADERS},
            local_reply_config={"mappers": [_refuse_overfull_headers()]},
            normalize_path=True,
            merge_slashes=True,
            use_remote_address=True,
            xff_num_trusted_hops=self.trusted_proxies,
            preserve_external_request_id=True,
            always_set_request_id_in_response=True,
            request_headers_timeout="60s",
            stream_idle_timeout="3600s",  # A long reply that is not streamed is silent until it is whole.
            early_header_mutation_extensions=[stripped],
            route_config={"virtual_hosts": [host]},
            http_filters=[
                _skipped_on_431(self._ext_proc()),
                extension("router", "filters.http.router.v3.Router", suppress_envoy_headers=True),
            ],
        )

    def _ext_proc(self) -> Json:
        duplex = self.body_mode == "FULL_DUPLEX_STREAMED"
        namespaces = {"untyped": [names.LB_NAMESPACE]}
        return extension(
            EXT_PROC,
            "filters.http.ext_proc.v3.ExternalProcessor",
            grpc_service={"envoy_grpc": {"cluster_name": PICKER}},
            failure_mode_allow=False,
            mutation_rules={"allow_expression": {"regex": names.MAX_RETRIES}},  # Envoy protects its `x-envoy` headers.
            message_timeout="30s",  # The default is 200 ms. Full-duplex mode has none, so requests can be held.
            processing_mode={
                "request_header_mode": "SEND",
                "response_header_mode": "SEND",
                "request_body_mode": self.body_mode,
                # A buffered response would hold every token back until the last.
                "response_body_mode": "STREAMED" if self.body_mode == "BUFFERED" else self.body_mode,
                "request_trailer_mode": "SEND" if duplex else "SKIP",
                "response_trailer_mode": "SEND" if duplex else "SKIP",
            },
            request_attributes=["source.address"],
            metadata_options={"forwarding_namespaces": namespaces, "receiving_namespaces": namespaces},
        )
