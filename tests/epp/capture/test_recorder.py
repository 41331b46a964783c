import json
import random
import stat
from contextlib import asynccontextmanager

import pytest

from epp.common.errors import ConfigError
from epp.config.model import Config
from epp.discovery.fleet import Fleet
from epp.telemetry.capture import recorder
from epp.telemetry.capture.reader import read_capture
from routing.config.schema import from_plain
from routing.model.observers import RequestObserver
from tests.support import extproc
from tests.support.exchange import Desk

JSON = {"content-type": "application/json"}
BODY = extproc.chat_body("a private question, é", stream=True)
STREAM = [b'data: {"text": "a private answer"}\n\n', b'data: {"usage": {"completion_tokens": 7}}\n\n']


class Capturing(Desk):
    def __init__(self, folder, limits_of_recorder=None, **settings):
        super().__init__(**settings)
        self.folder = folder
        self.recorder = recorder.Recorder(
            self.fleet.router,
            self.events,
            lambda: self.reader.secret.value,
            random.Random(1),
            **limits_of_recorder or {},
        )

    async def apply(self, config):
        fleet = Fleet(config, is_first=not self.recorder.writers)
        await self.recorder.prepare(fleet)
        self.budget.configure(config.limits)
        self.recorder.commit(fleet)

    async def configure(self, access_log=True, directory=None, **payloads):
        capture = {"loadBalancer": {"enabled": access_log}, "modelPod": {"enabled": True, **payloads}}
        plain = {"pools": [{"name": "chat", "endpoints": []}], "limits": {"maxBodyBytes": 100_000}}
        capture["directory"] = str(directory or self.folder)
        await self.apply(from_plain(plain | {"dataCapture": capture}, Config))

    def exchange(self, body=BODY, chunks=STREAM, headers=JSON, content_type="text/event-stream", **request):
        call = self.post(body, headers=headers, **request)
        call.say(extproc.response_headers(content_type=content_type), *map(extproc.response_body, chunks))
        call.say(extproc.response_body(b"", end=True))
        return call

    def text(self, tier):
        return "".join(path.read_text() for path in sorted((self.folder / tier).glob("*")))

    def records(self, tier):
        return [json.loads(line) for line in self.text(tier).splitlines()]


@asynccontextmanager
async def capturing(folder, pool=None, **settings):
    desk = Capturing(folder / "capture", **pool or {})
    await desk.configure(**settings)
    yield desk
    for each in desk.recorder.writers.values():
        each.close(30)
    assert desk.recorder.held.size_bytes == 0


async def test_the_access_log_marks_what_is_estimated(tmp_path):
    async with capturing(tmp_path) as desk:
        desk.exchange(chunks=[b'data: {"usage": {"prompt_tokens": 9, "completion_tokens": 7}}\n\n'])
        desk.exchange(chunks=STREAM[:1] * 3)
    exact, estimated = ({name: n for name, n in line.items() if "Tokens" in name} for line in desk.records("alb"))
    assert exact == {"inputTokens": 9, "outputTokens": 7}
    assert estimated.pop("estimatedInputTokens") > 0
    assert estimated == {"outputTokens": 3, "estimatedOutputTokens": 3}


async def test_capture_is_off_by_default(tmp_path):
    desk = Capturing(tmp_path)
    await desk.apply(desk.config)
    desk.exchange()
    assert (desk.events.open_tap(desk.reservations[0], BODY), desk.recorder.writers) == (None, {})
    assert desk.recorder not in desk.fleet.router.observers


async def test_a_record_has_sagemakers_shape_and_reads_back(tmp_path):
    async with capturing(tmp_path) as desk:
        assert extproc.body_of(desk.exchange().replies, "response_body") == b"".join(STREAM)
    [record] = desk.records("pod")
    sent = {"observedContentType": "application/json", "mode": "INPUT", "data": BODY.decode(), "encoding": "JSON"}
    assert record["captureData"]["endpointInput"] == sent
    assert record["captureData"]["endpointOutput"]["encoding"] == "BASE64"
    assert (record["eventVersion"], record["eventMetadata"]["inferenceId"]) == ("0", "r1")
    [read] = read_capture(desk.folder)
    assert (read.body, read.access.path, read.access.output_tokens) == (BODY, "/v1/chat/completions", 7)


async def test_the_access_log_has_each_way_that_a_request_ends_and_no_payload(tmp_path):
    limits = {"maxConcurrentRequests": 1, "maxQueueSize": 1}
    async with capturing(tmp_path, {"specs": 1, "limits": limits}) as desk:
        desk.exchange()
        running, waiting, _refused, _too_large = desk.post(), desk.post(), desk.post(), desk.post(b" " * 100_001)
        waiting.exchange.close()
        running.exchange.close()
    ends = [(r.get("status"), r.get("refusal"), "endpoint" in r) for r in desk.records("alb")]
    left = [(None, None, False), (None, None, True)]
    assert ends == [(200, None, True), (429, "saturated", False), (413, "request_too_large", False), *left]
    assert "private" not in desk.text("alb")


async def test_no_credential_is_ever_written(tmp_path):
    headers = JSON | {"authorization": "Bearer SECRET-1", "x-api-key": "SECRET-2", "cookie": "a=SECRET-3"}
    tools = [{"authorization": 'SECRET-\\"4'}, {"headers": {"X-Api-Key": "SECRET-5"}}]
    async with capturing(tmp_path) as desk:
        body, echo = extproc.chat_body(tools=tools, user="SECRET-1"), [b'{"error": "bad key SECR', b'ET-2"}']
        desk.exchange(body, echo, headers, "application/json", path="/v1/responses?key=SECRET-6")
    assert "SECRET" not in desk.text("alb") + desk.text("pod")
    assert json.loads(read_capture(desk.folder)[0].body)["tools"][0] == {"authorization": "[redacted]"}


async def test_only_the_owner_can_read_it_even_where_the_folder_was_open(tmp_path):
    (tmp_path / "capture/pod").mkdir(0o755, parents=True)
    async with capturing(tmp_path) as desk:
        desk.exchange()
    assert sorted(stat.S_IMODE(path.stat().st_mode) for path in desk.folder.rglob("*")) == [0o600, 0o600, 0o700, 0o700]


async def test_a_folder_that_cannot_be_used_stops_start_up(tmp_path):
    (tmp_path / "alb").symlink_to(tmp_path)
    with pytest.raises(ConfigError, match=r"dataCapture\.directory.*a link"):
        await Capturing(tmp_path).configure()


async def test_a_long_payload_is_cut_marked_and_not_replayed(tmp_path):
    async with capturing(tmp_path, payloadConfig={"maxPayloadSizeKB": 1}) as desk:
        desk.exchange(extproc.chat_body("x" * 50_000), [b"y" * 900] * 50, content_type="application/json")
        desk.exchange()
    assert [(len(p["data"]), p["truncated"]) for p in desk.records("pod")[0]["captureData"].values()] == [
        (1024, True)
    ] * 2
    assert [request.body for request in read_capture(desk.folder)] == [BODY]


async def test_bytes_that_are_not_text_survive(tmp_path):
    async with capturing(tmp_path) as desk:
        desk.exchange(b'\xff\n"\x00')
    assert read_capture(desk.folder)[0].body == b'\xff\n"\x00'


@pytest.mark.parametrize("mode", ["Input", "Output"])
async def test_one_direction_can_be_captured_alone(tmp_path, mode):
    async with capturing(tmp_path, captureOptions=[{"captureMode": mode}]) as desk:
        desk.exchange()
    assert list(desk.records("pod")[0]["captureData"]) == [f"endpoint{mode}"]


async def test_payloads_are_sampled_and_the_access_log_is_not(tmp_path):
    async with capturing(tmp_path, initialSamplingPercentage=25) as desk:
        for _ in range(200):
            desk.exchange()
    assert len(desk.records("alb")) == 200
    assert 30 < len(desk.records("pod")) < 70


@pytest.mark.parametrize("bound", ["max_held_bytes", "max_queued_bytes"])
async def test_what_exceeds_a_buffer_is_dropped_and_counted_and_the_request_is_whole(tmp_path, bound):
    async with capturing(tmp_path, {"limits_of_recorder": {bound: 10_000}}) as desk:
        assert len(extproc.body_of(desk.exchange(chunks=[b"y" * 6000] * 3).replies, "response_body")) == 18_000
        desk.exchange()
    assert (len(desk.records("pod")), desk.recorder.writers["pod"].dropped["buffer_full"]) == (1, 1)


async def test_a_reload_moves_it_and_turns_it_off(tmp_path):
    async with capturing(tmp_path) as desk:
        await desk.configure(directory=tmp_path / "moved")
        desk.exchange()
        await desk.configure(access_log=False, enabled=False)
        desk.exchange()
    assert desk.records("pod") == []
    desk.folder = tmp_path / "moved"
    assert len(desk.records("alb")) == len(desk.records("pod")) == 1


async def test_a_record_lets_go_of_its_prompt_once_the_log_has_it(tmp_path):
    async with capturing(tmp_path) as desk:
        records = []
        observer = RequestObserver()
        observer.started = records.append
        desk.fleet.router.observers.append(observer)
        desk.exchange()
    assert [(record.prompt.blocks, record.has_prefix) for record in records] == [([], True)]
