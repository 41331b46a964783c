import asyncio
import shutil
import ssl
import subprocess
import threading
from collections import Counter

import httpx
import pytest

from epp.config.model import PoolConfig
from epp.config.options import Tls
from epp.dataplane.auth.keys import ApiKey, Keyring, hash_of
from epp.discovery.fleet import Fleet, ListedPool
from epp.telemetry.metrics.aliases import ALIASES
from epp.telemetry.metrics.counts import MAX_PICK_SERIES
from epp.telemetry.metrics.flows import MAX_CLIENT_FLOWS, MAX_FLOWS, MAX_HISTOGRAMS
from epp.telemetry.metrics.page import SAMPLES_PER_TURN, Histogram, Metrics
from routing.config.schema import from_plain
from routing.model.endpoint import EndpointSpec
from routing.model.outcome import Outcome, Usage
from routing.model.request import Request
from routing.replication import Replication
from tests.support.certificates import write_pair
from tests.support.extproc import chat_body
from tests.support.observed import Observed, Page
from tests.support.routing import address, chat, endpoints, text

SPLIT = {"split": {"label": "revision", "weights": {"v1": 3, "v2": 1}}}
REWRITE = {"name": "up", "matches": [{"model": {"value": "chat"}}], "targets": [{"modelRewrite": "llama"}]}


def stream(desk, request, status=200):
    reservation = desk.fleet.reservation(request)
    desk.fleet.advance(0.25)
    reservation.first_token()
    desk.fleet.advance(1)
    reservation.release(Outcome(status, True, Usage(1000, 11, 900), response_bytes=500))


async def test_a_request_is_counted_under_both_families_of_names():
    desk = Observed(modelRewrites=[REWRITE])
    for tenant in "ab":
        stream(desk, chat(text(1), model="chat", tenant=tenant))
    page, models = await desk.page(), {"model_name": "chat", "target_model_name": "llama"}
    assert page("llm_d_epp_request_total", **models, fairness_id="a", priority="0") == 1
    assert [(s.labels, s.value) for s in page.series("inference_objective_request_total")] == [
        (models | {"priority": "0"}, 2)
    ]
    assert page("inference_objective_request_duration_seconds_bucket", le="1") == 0
    assert page("inference_objective_request_duration_seconds_bucket", le="1.25") == 2
    assert page("llm_d_epp_request_size_bytes_bucket", le="1.048576e+06") == 2
    assert page("llm_d_epp_request_ttft_seconds_sum", streaming="true") == 0.5
    assert page("llm_d_epp_request_streaming_tpot_seconds_sum") == pytest.approx(0.2)
    assert page("inference_objective_prompt_cached_tokens_sum") == 1800
    assert page("inference_extension_prefix_indexer_hit_ratio_sum") == 1
    assert page("inference_extension_scheduler_attempts_total", status="success", port="8000") == 2
    assert page("inference_extension_model_rewrite_decisions_total", model_rewrite_name="up") == 2


async def test_every_alias_is_of_a_metric_that_exists():
    page = await Observed().page()
    for name, alias in ALIASES.items():
        assert f"# TYPE llm_d_epp_{name} " in page.text
        assert f"# TYPE {alias.name} " in page.text


@pytest.mark.parametrize(("on_kubernetes", "expected"), [(True, "vllm-0"), (False, "vllm-0-rank-0")])
async def test_attempts_name_the_pod_and_queues_its_rank_as_the_go_epp_does(on_kubernetes, expected):
    source = {"endpoints": None, "inferencePool": "chat", "namespace": "models"} if on_kubernetes else {}
    desk = Observed([EndpointSpec(address(0), name="vllm-0-rank-0")])
    pool = from_plain({"name": "chat", "endpoints": [], **source}, PoolConfig)
    desk.observability.commit(Fleet(desk.config, {"chat": ListedPool(pool, ())}))
    desk.fleet.scrape(0, queued=3)
    desk.fleet.serve()
    page = await desk.page()
    assert page("llm_d_epp_scheduler_attempts_total", endpoint_name=expected) == 1
    assert page("inference_extension_scheduler_attempts_total", pod_name=expected) == 1
    assert page("llm_d_epp_per_endpoint_queue_size", model_server_endpoint="vllm-0-rank-0") == 3


async def test_a_stream_that_is_cut_still_counts_its_first_token():
    desk = Observed()
    reservation = desk.fleet.reservation()
    desk.fleet.advance(2)
    reservation.first_token()
    reservation.release(Outcome(200, complete=False))
    page = await desk.page()
    assert page("llm_d_epp_request_ttft_seconds_sum") == page("epp_side_ttft_seconds_sum") == 2
    assert page("epp_side_requests_total", outcome="abandoned") == page("llm_d_epp_request_total") == 1


async def test_a_removed_pools_counters_leave_the_page():
    desk = Observed()
    names = "epp_refusals_total", "epp_side_requests_total", "epp_empty_side_total", "epp_served_elsewhere_total"
    assert set(map(await desk.page(), names)) == {0}
    desk.fleet.router.update([])
    desk.observability.commit(Fleet(desk.config))
    assert set(map(await desk.page(), names)) == {None}


async def test_absent_usage_is_not_counted_as_zero():
    desk = Observed()
    desk.fleet.serve()
    page = await desk.page()
    assert page("llm_d_epp_request_duration_seconds_count") == 1
    assert page("llm_d_epp_request_input_tokens_count") is None


async def test_the_queue_and_demand_show_with_no_endpoints_and_return_to_zero():
    desk = Observed(0, queue={"emptyPoolTimeout": 600})
    assert (await desk.page())("llm_d_epp_flow_control_queue_size") == 0
    sent = [desk.fleet.send(chat(text(n, 100))) for n in range(12)]
    page = await desk.page()
    assert page("llm_d_epp_flow_control_queue_size", inference_pool="chat") == page("epp_demand_requests") == 12
    assert page("inference_extension_flow_control_queue_bytes") == 1200
    sent.pop().cancel()
    desk.update(1)
    desk.fleet.advance(2)
    page = await desk.page()
    assert page("llm_d_epp_flow_control_queue_size") == 0
    assert page("epp_demand_requests") == page("inference_objective_running_requests") == 11
    waits = "llm_d_epp_flow_control_request_queue_duration_seconds_count"
    assert (page(waits, outcome="Dispatched"), page(waits, outcome="EvictedContextCancelled")) == (11, 1)


async def test_another_replicas_reservation_is_load_but_no_request_or_demand():
    desk = Observed()
    peer = Observed().fleet
    theirs, ours = (Replication(fleet.router, str(n), lambda: None) for n, fleet in enumerate([peer, desk.fleet]))
    reservation = peer.reservation()
    ours.receive(theirs.take_batch())
    page = await desk.page()
    assert (page("epp_endpoint_in_flight_requests"), page("epp_demand_requests")) == (1, 0)
    reservation.first_token()
    reservation.release(Outcome(200, True))
    ours.receive(theirs.take_batch())
    page = await desk.page()
    assert (page("llm_d_epp_request_total"), page("epp_side_requests_total")) == (None, 0)


async def test_refusals_are_counted_by_reason_wherever_they_happen():
    desk = Observed(0, config={"limits": {"maxBodyBytes": 200}}, models=["llama"])
    desk.post()
    desk.post(b"x" * 201)
    desk.fleet.send(chat(model="unheard-of"))
    page = await desk.page()
    refusals = {s.labels["reason"]: s.value for s in page.series("epp_refusals_total") if s.value}
    assert refusals == {"no_endpoints": 1, "request_too_large": 1, "model_not_found": 1}
    errors = {s.labels["error_code"] for s in page.series("inference_objective_request_error_total")}
    assert errors == {"ServiceUnavailable", "BadRequest", "NotFound"}
    assert "unheard-of" not in page.text


async def test_each_side_has_its_own_outcomes_and_an_empty_one_is_counted():
    desk = Observed(endpoints(1, revision="v1") + endpoints(1, first=1, revision="v2"), traffic=SPLIT)
    sides = Counter()
    for _ in range(40):
        reservation = desk.fleet.reservation()
        sides[reservation.record.side] += 1
        reservation.release(Outcome(500 if reservation.record.side == "v2" else 200, True))
    page = await desk.page()
    assert page("epp_side_requests_total", side="v1", outcome="ok") == sides["v1"] > 0
    assert page("epp_side_requests_total", side="v2", outcome="server_error") == sides["v2"] > 0
    assert page("epp_side_duration_seconds_count") == sides["v1"]
    assert (page("epp_split_share", side="v2"), page("epp_empty_side_total")) == (0.25, 0)
    desk.update(endpoints(1, revision="v1"))
    moved = sum(desk.fleet.serve().record.side_was_empty for _ in range(40))
    assert (await desk.page())("epp_empty_side_total") == moved > 0


async def test_missing_keys_and_a_proxy_that_goes_elsewhere_are_counted():
    hashing = {"algorithm": "ConsistentHash", "consistentHash": {"type": "Header", "headers": [{"name": "x-user"}]}}
    desk = Observed(traffic=hashing)
    keyed = desk.fleet.reservation(chat(text(1), headers={"x-user": "u"}))
    keyed.served_by(keyed.choice.ranked[1].address)
    desk.fleet.reservation(chat()).served_by(address(9))
    for reservation in desk.fleet.running():
        reservation.release(Outcome(200, True))
    page = await desk.page()
    assert [page("epp_requests_without_key_total", key=key) for key in ("hash", "prefix")] == [1, 1]
    assert [page("epp_served_elsewhere_total", by=by) for by in ("fallback", "not_offered")] == [1, 1]


async def test_a_stale_endpoint_leaves_the_pools_figures_and_a_departed_one_the_page():
    desk = Observed()
    desk.fleet.scrape(0, queued=10)
    desk.fleet.advance(60)
    desk.fleet.scrape(1, queued=2, kv_cache_used_fraction=0.5)
    lingering = [desk.fleet.reservation() for _ in range(30)]
    page = await desk.page()
    assert (page("inference_pool_ready_pods", name="chat"), page("inference_pool_average_queue_size")) == (1, 2)
    assert page("epp_endpoint_scrape_age_seconds", model_server_endpoint=address(0)) == 60
    assert page("inference_pool_per_pod_queue_size", model_server_pod=address(1)) == 2
    desk.update(endpoints(1, first=1))
    assert (await desk.page())("epp_demand_requests") == 30
    for reservation in lingering:
        reservation.release(Outcome(200, True))
    assert address(0) not in (await desk.page()).text


async def test_clients_cannot_grow_the_page_and_configured_names_keep_their_own():
    desk = Observed(modelRewrites=[REWRITE], config={"tenants": [{"name": "paying", "nominal": 1}]})
    for n in range(3000):
        desk.fleet.serve(chat(model=f"m{n}", tenant=f"t{n}"))
    desk.fleet.serve(chat(model="chat", tenant="paying"))
    page = await desk.page()
    assert len(page.series("llm_d_epp_request_total")) == MAX_CLIENT_FLOWS + 2
    assert page("llm_d_epp_request_total", model_name="other", fairness_id="other") == 3000 - MAX_CLIENT_FLOWS
    assert page("llm_d_epp_request_total", model_name="chat", fairness_id="paying") == 1


async def lines_of(desk, *metrics):
    """Parsing all of a page this large would take many seconds."""
    page = b"".join([piece async for piece in desk.observability.metrics.page()]).decode()
    return Page("".join(line for line in page.splitlines(keepends=True) if line.startswith(metrics)))


async def test_many_keyed_tenants_keep_their_counters_and_share_their_models_histograms():
    desk = Observed()
    desk.authenticator.use(Keyring([]))
    for n in range(1000):
        desk.fleet.serve(chat(model="llama", tenant=f"t{n}"))
    page = await lines_of(desk, "llm_d_epp_request_total", "llm_d_epp_request_size_bytes_count")
    assert [sample.value for sample in page.series("llm_d_epp_request_total")] == [1] * 1000
    assert len(page.series("llm_d_epp_request_size_bytes_count")) == MAX_HISTOGRAMS.by_tenant + 1
    assert page("llm_d_epp_request_size_bytes_count", fairness_id="other") == 1000 - MAX_HISTOGRAMS.by_tenant


async def test_configured_names_cannot_multiply_without_bound_and_no_request_is_lost():
    models = [f"m{n}" for n in range(1100)]
    desk = Observed(100, models=models, traffic={"algorithm": "Random"})
    desk.authenticator.use(Keyring([]))
    for n, model in enumerate([*models[:900] * 12, *models[900:]]):
        desk.fleet.serve(Request(model=model, tenant=f"t{n % 1999}"))
    most_series = {
        "llm_d_epp_request_total": MAX_FLOWS.by_model + 1,
        "llm_d_epp_request_size_bytes_count": MAX_HISTOGRAMS.by_model + 1,
        "llm_d_epp_scheduler_attempts_total": MAX_PICK_SERIES + 100,
    }
    page = await lines_of(desk, *most_series)
    for metric, most in most_series.items():
        assert most - 100 <= len(page.series(metric)) <= most
        assert page(metric) == 11_000


async def test_a_keys_tenant_keeps_its_name_and_a_strangers_claim_gets_none():
    desk = Observed()
    for number in range(MAX_CLIENT_FLOWS):
        desk.fleet.serve(chat(model=f"m{number}"))
    desk.authenticator.use(Keyring([]))
    desk.post(headers={"x-llm-d-inference-fairness-id": "claimed"})
    desk.fleet.serve(chat(tenant="from-a-key"))
    tenants = {sample.labels["fairness_id"] for sample in (await desk.page()).series("llm_d_epp_request_total")}
    assert tenants == {"default-flow", "from-a-key"}


async def test_each_refusal_is_counted_for_its_keys_tenant_and_priority():
    desk = Observed(config={"limits": {"maxBodyBytes": 200}})
    desk.fleet.update(tenants=[{"name": "shop", "nominal": 1}])
    desk.update()
    desk.authenticator.use(Keyring([ApiKey("shop", hash_of("k"), priority=3, models=("llama",))]))
    for body in b"x" * 201, chat_body(model="other"), chat_body(), chat_body():
        desk.post(body, headers={"x-api-key": "k", "x-llm-d-inference-fairness-id": "claimed"})
    errors = (await desk.page()).series("llm_d_epp_request_error_total", fairness_id="shop", priority="3")
    assert {sample.labels["error_code"] for sample in errors} == {"BadRequest", "Forbidden", "ResourceExhausted"}


async def test_a_prompt_that_cannot_be_read_counts_as_having_no_prefix_key():
    desk = Observed()
    desk.post(b'{"model": "llama", "messages": 5}')
    assert (await desk.page())("epp_requests_without_key_total", key="prefix") == 1


async def test_a_clients_text_stays_one_label_value():
    desk, name = Observed(), 'a"} 1\nfake_metric{x="\\ü'
    desk.fleet.serve(chat(model=name))
    desk.fleet.serve(chat(model="x" * 5000))
    models = {sample.labels["model_name"] for sample in (await desk.page()).series("llm_d_epp_request_total")}
    assert models == {name, "other"}


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
async def test_promtool_finds_no_fault_in_the_page_beyond_the_go_epps_own_names():
    desk = Observed(modelRewrites=[REWRITE])
    stream(desk, chat(text(1), model="chat"))
    lint = subprocess.run(
        ["promtool", "check", "metrics"], input=(await desk.page()).text, text=True, capture_output=True
    )
    assert [line for line in lint.stderr.splitlines() if not line.startswith(("inference_", "llm_d_"))] == []


async def test_requests_and_fleet_changes_go_on_while_the_page_is_written():
    desk = Observed(20)
    writing, turns = asyncio.create_task(desk.page()), 0
    while not writing.done():
        turns += 1
        reservation = desk.fleet.reservation(chat(model=f"m{min(turns // 20, 15)}"))
        desk.update(endpoints(20, first=turns % 5))
        if turns % 50:
            reservation.release(Outcome(400 if turns % 3 else 200, True))
        await asyncio.sleep(0)
    assert turns > 20
    assert writing.result()("epp_endpoints") == 20


async def page_of(metrics):
    return Page(b"".join([piece async for piece in metrics.page()]).decode())


async def test_figures_are_read_on_the_event_loop_and_a_long_reading_lets_it_turn():
    metrics, threads, turns = Metrics(), set(), []

    def read():
        asyncio.get_running_loop().call_soon(turns.append, "turned")
        for _ in range(2 * SAMPLES_PER_TURN):
            threads.add(threading.current_thread())
            yield (str(len(turns)),), 1

    metrics.gauge("epp_many", "Help.", read, ("turns",))
    page = await page_of(metrics)
    assert threads == {threading.current_thread()}
    assert page("epp_many", turns="0") == page("epp_many", turns="1") == SAMPLES_PER_TURN


async def test_a_histogram_is_shown_as_it_was_when_it_was_read():
    metrics, histogram = Metrics(), Histogram((0.0001, 2, 2**20))

    def read():
        yield (), histogram
        histogram.observe(1)

    histogram.observe(1)
    metrics.histogram("epp_sizes", "Help.", read)
    page = await page_of(metrics)
    buckets = {sample.labels["le"]: sample.value for sample in page.series("epp_sizes_bucket")}
    assert buckets == {"0.0001": 0, "2": 1, "1.048576e+06": 1, "+Inf": 1}
    assert page("epp_sizes_sum") == page("epp_sizes_count") == 1


async def test_a_lone_surrogate_in_a_label_does_not_fail_the_page():
    metrics = Metrics()
    metrics.gauge("epp_named", "Help.", lambda: {("a\udcff",): 1}, ("name",))
    assert (await page_of(metrics))("epp_named", name="a?") == 1


async def test_others_publish_with_one_line():
    desk = Observed()
    desk.observability.metrics.gauge("epp_connected", "Help.", lambda: True)
    desk.observability.metrics.gauge("epp_unknown", "Help.", lambda: None)
    desk.observability.metrics.counter("epp_drops_total", "Help.", lambda: {("full",): 3}, ("reason",))
    page = await desk.page()
    assert (page("epp_connected"), page("epp_unknown"), page("epp_drops_total", reason="full")) == (1, None, 3)


async def test_with_authentication_on_only_a_checked_token_opens_the_page():
    async def check(token):
        return 200 if token == "good" else 403

    async def statuses(observability):
        async with observability.listening(), httpx.AsyncClient() as client:
            url = f"http://127.0.0.1:{observability.metrics_port}/metrics"
            headers = [{}, {"authorization": "Bearer bad"}, {"authorization": "Bearer good"}]
            return [(await client.get(url, headers=each)).status_code for each in headers]

    observability = Observed(options={"metrics_auth": True}).observability
    assert await statuses(observability) == [401, 503, 503]
    observability = Observed(options={"metrics_auth": True}, check_token=check).observability
    assert await statuses(observability) == [401, 403, 200]


async def test_the_metrics_port_serves_tls_and_asks_for_a_clients_certificate(tmp_path):
    server, client = write_pair(tmp_path / "server"), write_pair(tmp_path / "client")
    observability = Observed(
        options={"metrics_tls": Tls(server), "metrics_client_ca": client / "tls.crt"}
    ).observability

    async def get(with_certificate):
        tls = ssl.create_default_context(cafile=server / "tls.crt")
        if with_certificate:
            tls.load_cert_chain(client / "tls.crt", client / "tls.key")
        async with httpx.AsyncClient(verify=tls) as http:
            return await http.get(f"https://127.0.0.1:{observability.metrics_port}/metrics")

    async with observability.listening():
        assert "epp_endpoints" in (await get(with_certificate=True)).text
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            await get(with_certificate=False)
