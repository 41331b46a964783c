"""What the picker keeps for a second pass is bounded, and a request that never gets one still ends."""

from epp.dataplane.extproc import headers as names
from epp.dataplane.extproc.second_pass import COMES_BACK_WITHIN_S
from routing.config.pool import PoolSettings
from routing.config.schema import from_plain
from routing.model.observers import RequestObserver
from routing.scheduling.pool import PoolSnapshot
from tests.support import extproc
from tests.support.exchange import Desk
from tests.support.routing import endpoints

BODY = extproc.chat_body("x" * 1000)


def desk_with_a_spare(**config):
    desk = Desk(config=config)
    pools = {"name": "chat", "fallbackTo": [{"pool": "spare"}]}, {"name": "spare", "models": ["small"]}
    snapshots = [PoolSnapshot(from_plain(each, PoolSettings), tuple(endpoints(1, n))) for n, each in enumerate(pools)]
    desk.fleet.router.update(snapshots)
    return desk


def asks_for_second_pass(call):
    [reply] = call.say(extproc.response_headers(429, "application/json", details="via_upstream"))
    return names.SECOND_PASS in reply.headers


def test_a_body_is_kept_only_for_an_envoy_that_can_restart_and_only_until_the_response_or_the_streams_end():
    desk = desk_with_a_spare()
    desk.post(BODY)
    answered, abandoned = (desk.post(BODY, own_envoy=True) for _ in range(2))
    assert desk.second_passes.kept_bytes == 2 * len(BODY)
    answered.say(extproc.response_headers())
    abandoned.exchange.close()
    assert desk.second_passes.kept_bytes == 0


def test_past_the_limit_the_oldest_request_gets_its_servers_own_error():
    desk = desk_with_a_spare(limits={"maxBufferedBytes": 4 * 2 * len(BODY)})
    calls = [desk.post(BODY, own_envoy=True) for _ in range(3)]
    assert [asks_for_second_pass(call) for call in calls] == [False, True, True]


def test_a_request_whose_client_left_between_the_passes_is_ended_and_let_go():
    desk = desk_with_a_spare()
    records = []
    desk.fleet.router.observers.append(observer := RequestObserver())
    observer.ended = records.append
    call = desk.post(BODY, own_envoy=True)
    assert asks_for_second_pass(call)
    call.exchange.close()
    desk.fleet.advance(COMES_BACK_WITHIN_S)
    assert [(record.outcome.status, record.passed[0].pool) for record in records] == [(None, "chat")]
    assert desk.second_passes.kept_bytes == 0


def test_a_second_pass_that_another_picker_asked_for_gets_503():
    call = desk_with_a_spare().open(extproc.request_headers(names.SECOND_PASS_PATH, {names.SECOND_PASS: "unknown"}))
    assert call.replies[0].status == 503
