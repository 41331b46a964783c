import base64
import struct

import httpx
import pytest

from epp.common.errors import ConfigError
from epp.dataplane.bodies.apis import Api
from epp.dataplane.bodies.request_reader import read_body
from epp.telemetry.capture.prompt_hashes import as_prompt, conceal
from epp.telemetry.capture.reader import read_capture
from loadtest.workloads.traces import open_source
from routing.model.request import Request
from tests.support.extproc import chat_body
from tests.support.prefixes import shared_length
from tests.support.processes import EPP, running, until
from tests.support.stack import gateway, model_servers, pool_of

SECRET = 0x0123456789ABCDEF
TEXT = "confidential " * 1000
OPENING = chat_body(TEXT)
FOLLOW_UP = chat_body(TEXT, "Yes.", "Why? " * 600)
BRANCH = chat_body(TEXT[:3000] + "and now for something else " * 50)


def prompt_of(body, secret=SECRET):
    return read_body(Request(), Api.CHAT, body, secret=secret).prompt


def logged(body, tenant="shop", secret=SECRET):
    return as_prompt(conceal(prompt_of(body, secret), tenant, secret))


def hashes_of(prompt):
    return {*prompt.blocks, prompt.turn_key}


@pytest.mark.parametrize("other", [OPENING, FOLLOW_UP, BRANCH, chat_body("short")], ids=range(4))
def test_logged_prompts_share_what_the_real_ones_did(other):
    real = shared_length(prompt_of(OPENING).blocks, prompt_of(other).blocks)
    assert shared_length(logged(OPENING).blocks, logged(other).blocks) == real
    assert (logged(other).previous_turn_key == logged(OPENING).turn_key) == (other is FOLLOW_UP)


def test_no_logged_hash_is_one_that_a_reader_could_compute_or_extend():
    written = conceal(prompt_of(FOLLOW_UP), "shop", SECRET)
    content = written.blocks + written.turn + written.previous_turn
    for seed in hashes_of(prompt_of(FOLLOW_UP)) | hashes_of(prompt_of(OPENING)) | {SECRET}:
        assert struct.pack("<Q", seed) not in content
        assert struct.pack(">Q", seed) not in content
    # The router's hashes alone do not give the logged ones.
    assert not hashes_of(as_prompt(conceal(prompt_of(FOLLOW_UP), "shop", 0))) & hashes_of(as_prompt(written))


def test_the_same_prompt_from_another_tenant_has_no_hash_in_common():
    assert not hashes_of(logged(OPENING)) & hashes_of(logged(OPENING, tenant="reader"))


def serve(folder, bodies, *, payloads=False, **access_log):
    """A gateway's whole life."""
    capture = {"directory": str(folder), "loadBalancer": {"enabled": True, **access_log}}
    capture["modelPod"] = {"enabled": payloads, "bufferConfig": {"batchSize": 1}}
    with model_servers(models=["llama"]) as servers, gateway(pool_of(servers), dataCapture=capture) as front:
        for body in bodies:
            httpx.post(f"{front.url}/v1/chat/completions", content=body, headers={"content-type": "application/json"})
        until(lambda: front.metric("epp_capture_records_total", tier="alb") == len(bodies))


def shape(path):
    """The lengths of a replay's turns, and the tokens that each shares with each other."""
    turns = [user.turns[0] for user in open_source(str(path)).workload().users]
    tokens = [turn.transcript.block_hashes(1) for turn in turns]
    return [
        (turn.output_tokens, [shared_length(own, other) for other in tokens])
        for turn, own in zip(turns, tokens, strict=True)
    ]


def test_an_access_log_replays_as_the_payloads_do_and_is_enough_for_a_plan(tmp_path):
    serve(tmp_path, [OPENING, FOLLOW_UP, chat_body(TEXT, model="unknown"), BRANCH], payloads=True, promptHashes=True)
    [log] = tmp_path.glob("alb/*")
    assert "confidential" not in log.read_text()
    assert shape(log) == shape(tmp_path)
    payloads = [line for file in tmp_path.glob("pod/*") for line in file.read_text().splitlines(keepends=True)]
    (tmp_path / "served.jsonl").write_text("".join(line for line in payloads if '"status":200' in line))
    assert shape(log) == shape(tmp_path / "served.jsonl")
    assert [shared[0] > 500 for _, shared in shape(log)] == [True] * 3
    with running([*EPP, "plan", "--workload", tmp_path / "alb", "--policy=auto", "--warm-up=0"]) as process:
        assert process.wait(120) == 0, process.output
        assert "auto: 1 endpoint." in process.output


def test_a_replay_across_a_restart_says_that_its_hashes_do_not_match(tmp_path):
    for body in OPENING, FOLLOW_UP:
        serve(tmp_path, [body], promptHashes=True)
    [caveat] = open_source(str(tmp_path)).recording.caveats
    assert "hashed with 2 keys" in caveat


def test_hashes_are_logged_only_when_asked_for(tmp_path):
    serve(tmp_path, [OPENING])
    with pytest.raises(ConfigError, match=r"turn on `loadBalancer\.promptHashes`"):
        read_capture(tmp_path)


def test_a_line_with_more_hashes_than_its_size_allows_is_refused(tmp_path):
    blocks = base64.b64encode(bytes(16)).decode()
    prompt = f'{{"keyId":"k","sizeBytes":9,"blocks":"{blocks}","turn":""}}'
    (tmp_path / "log.jsonl").write_text(f'{{"requestId":"a","prompt":{prompt}}}\n')
    with pytest.raises(ConfigError, match=r"log\.jsonl:1: .*`blocks` does not match `sizeBytes`"):
        read_capture(tmp_path)
