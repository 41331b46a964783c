"""Envoy's configuration, as plain data: the parts that the gateway and `epp render envoy` share."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from epp.config.scrape import AppProtocol
from epp.dataplane.extproc import headers as names
from epp.proxies import cors, retries, second_pass
from epp.proxies.error_replies import MAX_HEADERS, local_reply_config
from epp.proxies.messages import Json, extension, members, metadata_key, set_header, socket_address, typed
from epp.proxies.upstream_tls import PickerTrust, to_picker
from routing.model.address import split_address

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
_IS_GET = {"name": ":method", "string_match": {"exact": "GET"}}
# Envoy's default of 1,024 fails requests as `overflow` while the model servers still have room.
_NO_BREAKER = 1_000_000
MAX_CLIENT_CONNECTIONS = 50_000
# The picker may rewrite a body's model to a longer name, after it has checked the body's size.
_REWRITE_BYTES = 8 * 2**10


def load_assignment(name: str, addresses: Iterable[str]) -> Json:
    return members(name, [socket_address(*split_address(address)) for address in addresses])


def cluster(name: str, protocol: AppProtocol, http: Json | None = None, **fields: object) -> Json:
    """`http` adds to its HttpProtocolOptions."""
    limits = dict.fromkeys(("max_connections", "max_pending_requests", "max_requests", "max_retries"), _NO_BREAKER)
    version = "http_protocol_options" if protocol == "http" else "http2_protocol_options"
    # uvicorn and hypercorn close a connection that has idled for 5 s, and a request sent at that moment would fail.
    idle = {} if name == PICKER else {"idle_timeout": "4s"}
    options: Json = {"explicit_http_config": {version: {}}, "common_http_protocol_options": idle}
    kind = "extensions.upstreams.http.v3.HttpProtocolOptions"
    return {
        "name": name,
        "connect_timeout": "2s",
        "circuit_breakers": {"thresholds": [limits]},
        "typed_extension_protocol_options": {f"envoy.{kind}": typed(kind, **options, **http or {})},
        **fields,
    }


def pool_cluster(name: str, protocol: AppProtocol, addresses: Iterable[str], tls: Mapping[str, Json] = {}) -> Json:
    """Tries the picker's list in order, reports which endpoint served, and never leaves the list or its members.

    `tls` has the transport socket of each address that is not spoken to in the clear.
    """
    # Envoy needs a policy for when none of the list is a member. This one finds nobody: the others may be drained.
    round_robin = extension("round_robin", "load_balancing_policies.round_robin.v3.RoundRobin")
    nobody = extension(
        "subset",
        "load_balancing_policies.subset.v3.Subset",
        fallback_policy="NO_FALLBACK",
        subset_selectors=[{"keys": ["none"]}],
        subset_lb_policy={"policies": [{"typed_extension_config": round_robin}]},
    )
    policy = extension(
        "envoy.load_balancing_policies.override_host",
        "load_balancing_policies.override_host.v3.OverrideHost",
        override_host_sources=[{"metadata": metadata_key(names.LB_NAMESPACE, names.DESTINATION)}],
        selected_host_key=metadata_key(names.LB_NAMESPACE, names.SERVED),
        fallback_policy={"policies": [{"typed_extension_config": nobody}]},
    )
    policies = {"policies": [{"typed_extension_config": policy}]}
    addresses = list(addresses)
    assignment = load_assignment(name, addresses)
    sockets: list[Json] = []
    for address, member in zip(addresses, assignment["endpoints"][0]["lb_endpoints"], strict=True):
        if socket := tls.get(address):
            if socket not in sockets:
                sockets.append(socket)
            member["metadata"] = {"filter_metadata": {"envoy.transport_socket_match": {"tls": sockets.index(socket)}}}
    matches = [{"name": f"tls-{n}", "match": {"tls": n}, "transport_socket": each} for n, each in enumerate(sockets)]
    return cluster(
        name, protocol, load_balancing_policy=policies, load_assignment=assignment, transport_socket_matches=matches
    )


def original_dst_cluster(name: str, protocol: AppProtocol, http: Json | None = None, **fields: object) -> Json:
    """Like `pool_cluster`, but has no members: it connects to whatever the picker names."""
    return cluster(
        name,
        protocol,
        http,
        type="ORIGINAL_DST",
        lb_policy="CLUSTER_PROVIDED",
        original_dst_lb_config={"metadata_key": retries.NEXT_ADDRESS},
        **fields,
    )


def picker_cluster(address: str, tls: bool = False, trust: PickerTrust | None = None) -> Json:
    picker = cluster(PICKER, "kubernetes.io/h2c", type="STRICT_DNS", load_assignment=load_assignment(PICKER, [address]))
    picker["dns_lookup_family"] = "V4_PREFERRED"
    if tls:
        picker["transport_socket"] = to_picker(trust)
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
    """A route to model servers, which keeps the body for a retry."""
    # Envoy's default timeout of 15 s would cut streams.
    action = {**destination, "timeout": "0s", "retry_policy": retries.POLICY}
    match = {"prefix": "/", **(only_if or {})}
    return {"match": match, "route": action, "request_body_buffer_limit": max_body_bytes + _REWRITE_BYTES}


def _answer(match: Json, status: int, ask_picker_first: bool = False) -> Json:
    """A route that Envoy answers itself. An error gets its body from `local_reply_config`."""
    skipped = typed("extensions.filters.http.ext_proc.v3.ExtProcPerRoute", disabled=True)
    return {
        "match": match,
        "direct_response": {"status": status},
        "typed_per_filter_config": {} if ask_picker_first else {EXT_PROC: skipped},
    }


def _health() -> Json:
    route = _answer({"path": "/health"}, 200)
    route["direct_response"]["body"] = {"inline_string": "{}"}
    return route | {"response_headers_to_add": [set_header("content-type", "application/json")]}


def _fail_health_while_stopping() -> Json:
    """So that a load balancer stops sending before the port closes. Until then, `_health` answers."""
    path = {"name": ":path", "string_match": {"safe_regex": {"regex": r"/health(\?.*)?"}}}
    return extension("health", "filters.http.health_check.v3.HealthCheck", pass_through_mode=True, headers=[path])


def _refuse_websocket() -> Json:
    """Codex tries a WebSocket first, and turns to HTTP at once only on 426. The `upgrade` header is gone by now."""
    handshake = [_IS_GET, {"name": "sec-websocket-key", "present_match": True}]
    return _answer({"safe_regex": {"regex": "/v1/responses/?"}, "headers": handshake}, 426)


def _refuse_other_paths() -> list[Json]:
    # The picker answers for one model. If it does not, no server may be asked: a name can hold `..%2F`.
    one_model = {"prefix": "/v1/models/", "headers": [_IS_GET]}
    # Several patterns, since Envoy limits the size of each.
    patterns = [{"safe_regex": {"regex": rf"({path})(\?.*)?"}} for path in INFERENCE_PATHS]
    none_of_them = [{"name": ":path", "string_match": pattern, "invert_match": True} for pattern in patterns]
    return [_answer(one_model, 404, ask_picker_first=True), _answer({"prefix": "/", "headers": none_of_them}, 404)]


def _strip_steering_headers() -> Json:
    """Envoy itself removes only some `x-envoy` headers, and only from clients that it takes for external."""
    mutations: list[Json] = [{"remove": name} for name in (*names.STEERING, *names.MODEL_REWRITE, names.MODEL_NAME)]
    mutations.append({"remove_on_match": {"key_matcher": {"prefix": "x-envoy-"}}})
    return extension("strip", "http.early_header_mutation.header_mutation.v3.HeaderMutation", mutations=mutations)


def _show_token(token: str | None) -> list[Json]:
    kind = "http.early_header_mutation.header_mutation.v3.HeaderMutation"
    return [extension("token", kind, mutations=[{"append": set_header(names.ENVOY_TOKEN, token)}])] if token else []


def _skipped_on_bad_http(ext_proc: Json) -> Json:
    """Envoy answers a request that it cannot parse and closes at once, before the picker could hand the answer back."""

    def switch(kind: str, cases: Json, **fields: object) -> Json:
        value = {"name": "value", "typed_config": typed(f"type.matcher.v3.{kind}", **fields)}
        return {"matcher_tree": {"input": value, "exact_match_map": {"map": cases}}}

    skip = {"action": extension("skip", "filters.common.matcher.action.v3.SkipFilter")}
    if_envoys_own = {"matcher": switch("HttpResponseLocalReplyMatchInput", {"true": skip})}
    statuses = dict.fromkeys(("400", "431", "501"), if_envoys_own)
    matcher = switch("HttpResponseHeaderMatchInput", statuses, header_name=":status")
    return extension(
        EXT_PROC, "common.matching.v3.ExtensionWithMatcher", extension_config=ext_proc, xds_matcher=matcher
    )


@dataclass(frozen=True, slots=True)
class Listener:
    host: str
    port: int
    body_mode: BodyMode = "FULL_DUPLEX_STREAMED"
    secret_source: Json | None = None  # For TLS: where Envoy gets the secret named `public`.
    trusted_proxies: int = 0
    all_paths: bool = False
    token: str | None = None  # For the picker, with each request.
    idle_timeout_s: int = 3600  # A long reply that is not streamed is silent until it is whole.

    def route_config(self, to_models: list[Json], origins: Collection[str] = ()) -> Json:
        refusals = [] if self.all_paths else _refuse_other_paths()
        answers = [_health(), _refuse_websocket(), *refusals]
        for_pages = cors.for_pages(_answer(cors.PREFLIGHT, 200), answers, origins)
        host: Json = {
            "name": "models",
            "domains": ["*"],
            "routes": [second_pass.route(), *for_pages, *answers, *to_models],
            "typed_per_filter_config": cors.filter_policy(origins),
            # The next hop may be another gateway, or a sidecar that would obey these.
            "request_headers_to_remove": [
                names.POOL,
                names.DESTINATION,
                names.ENVOY_TOKEN,
                "x-envoy-external-address",
                "origin",  # It has been checked. A gateway behind this one may have no keys, and would refuse it.
            ],
        }
        return {"name": "public", "virtual_hosts": [host]}

    def serving(self, routes: Json, original_dst: bool = False) -> Json:
        """`routes` is the connection manager's `route_config` or `rds`. `original_dst` is their clusters' kind."""
        chain: Json = {"name": names.OWN_FILTER_CHAIN, "filters": [self._connection_manager(routes, original_dst)]}
        if self.secret_source:
            secret = {"name": "public", "sds_config": self.secret_source}
            context = {"alpn_protocols": ["h2", "http/1.1"], "tls_certificate_sds_secret_configs": [secret]}
            kind = "transport_sockets.tls.v3.DownstreamTlsContext"
            chain["transport_socket"] = extension("tls", kind, common_tls_context=context)
        address = socket_address(self.host, self.port)
        if self.host == "::":
            address["socket_address"]["ipv4_compat"] = True
        # With reuse_port a second gateway would share the port in silence, and take half of the requests.
        listener = {"name": "public", "address": address, "enable_reuse_port": False, "filter_chains": [chain]}
        listener["connection_balance_config"] = {"exact_balance": {}}  # Or one worker may get every connection.
        return listener

    def _connection_manager(self, routes: Json, original_dst: bool) -> Json:
        router = extension(
            "router",
            "filters.http.router.v3.Router",
            suppress_envoy_headers=True,
            upstream_http_filters=retries.attempt_filters(original_dst),
        )
        return extension(
            "http",
            "filters.network.http_connection_manager.v3.HttpConnectionManager",
            stat_prefix="public",
            http_protocol_options={
                # Proxies in front may speak HTTP/1.0, and send health checks that name no host.
                "accept_http_10": True,
                "default_host_for_http_10": "localhost",
                # An upgrade is only an offer, but Envoy would answer one that it does not serve with 403.
                "ignore_http_11_upgrade": [{"safe_regex": {"regex": ".*"}}],
            },
            common_http_protocol_options={"max_headers_count": MAX_HEADERS},
            local_reply_config=local_reply_config(),
            normalize_path=True,
            merge_slashes=True,
            use_remote_address=True,
            xff_num_trusted_hops=self.trusted_proxies,
            preserve_external_request_id=True,
            always_set_request_id_in_response=True,
            request_headers_timeout="60s",
            stream_idle_timeout=f"{self.idle_timeout_s}s",
            early_header_mutation_extensions=[_strip_steering_headers(), *_show_token(self.token)],
            **routes,
            http_filters=[
                *second_pass.filters(),
                cors.http_filter(),
                _fail_health_while_stopping(),
                _skipped_on_bad_http(self._ext_proc()),
                *([retries.start_of_list()] if original_dst else []),
                router,
            ],
        )

    def _ext_proc(self) -> Json:
        duplex = self.body_mode == "FULL_DUPLEX_STREAMED"
        return extension(
            EXT_PROC,
            "filters.http.ext_proc.v3.ExternalProcessor",
            grpc_service={"envoy_grpc": {"cluster_name": PICKER}},
            failure_mode_allow=False,
            # Envoy otherwise lets no processor set an `x-envoy` header.
            mutation_rules={
                "allow_expression": {"regex": "|".join((*retries.PICKER_HEADERS, second_pass.PICKER_HEADERS))}
            },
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
            request_attributes=["source.address", names.FILTER_CHAIN_ATTRIBUTE],
            response_attributes=["response.code_details"],  # `via_upstream`, unless the reply is Envoy's own.
            metadata_options={
                "forwarding_namespaces": {"untyped": [names.LB_NAMESPACE]},
                "receiving_namespaces": {
                    "untyped": [names.LB_NAMESPACE, names.UPSTREAM_NAMESPACE, names.RETRIES_NAMESPACE]
                },
            },
        )
