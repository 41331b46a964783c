import asyncio
import json
from contextlib import aclosing
from pathlib import Path

import pytest
import yaml

from epp.common.errors import ConfigError
from epp.config.documents import read_document
from epp.config.loading import parse_config
from epp.config.model import Config, parse_endpoint
from epp.config.watched_file import WatchedFile
from epp.discovery.endpoints_file import parse_endpoints_file
from epp.discovery.resolver import Resolver
from epp.discovery.sources import Sources
from tests.support.observed import eventually

CLEAN = """\
pools:
- name: chat
  endpoints:
  - 127.0.0.1:8001
  - {address: "[::1]:8002", labels: {revision: "1.10"}}
  traffic:
    split: {label: revision, weights: {"1.10": 10}}
  queue: {maxWait: 90s, maxBytes: 1Mi}
"""


def parse(content):
    return read_document(content if isinstance(content, bytes) else content.encode(), "epp.yaml").convert(Config)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace(": 10}", ': "10"}').replace("90s", "1m30s").replace("1Mi", "'1048576'"),
        CLEAN.replace('"1.10"', "1.10"),
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        f"---\n# nothing\n---\n{CLEAN}---\n",
        CLEAN + "  limits:\ntenants:\n",
        "version: 1\n" + CLEAN,
    ],
    ids=["crlf", "bom", "utf-16", "blanks", "quoted", "unquoted", "json", "empty documents", "empty keys", "version"],
)
def test_a_file_as_people_save_it_means_the_same(saved):
    assert parse(saved) == parse(CLEAN)


def test_a_key_that_overrides_a_merged_one_is_not_given_twice():
    data = read_document(b"deep: {base: &a {x: 1}, tuned: &b {<<: *a, x: 2}}\nagain: {<<: *b}", "epp.yaml").data
    assert data["again"] == data["deep"]["tuned"] == {"x": "2"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("traffic", "trafic"), r"epp.yaml:6: pools\[0\].trafic: unknown key. Write `traffic`"),
        (CLEAN + "  appProtocol: grpc", r":9: pools\[0\].appProtocol: 'grpc' is not allowed. Use one of: http, kub"),
        (CLEAN.replace("90s", "soon"), r":8: pools\[0\].queue.maxWait: 'soon' is not a duration. Write it like"),
        (CLEAN.replace(": 10}", ": -1}"), r":7: pools\[0\].traffic.split.weights: .*>= 0"),
        (CLEAN.replace(": 10}", ": .nan}"), r":7: pools\[0\].traffic.split.weights"),
        (CLEAN.replace(":8001", ""), r"'127.0.0.1' is not an address. Write it like"),
        (CLEAN.replace("[::1]:8002", "http://127.0.0.1:8001/"), "'127.0.0.1:8001' is listed 2 times"),
        (CLEAN + "  name: again", ":9: .*`name` is given twice"),
        (CLEAN + "---\n" + CLEAN, ":10: a second YAML document"),
        (CLEAN.replace("  traffic", "\ttraffic"), ":6: not valid YAML"),
        ("pools: [{name: a, endpoints: [], metrics: {enabled: false}, queue: {flowControl: true}}]", "never hold"),
        ("pools: [{name: chat}]", "exactly one of `endpoints`"),
        ("pools: [{endpoints: []}]", "add the key `name`"),
        ("pools: [{name: a, endpoints: []}, {name: b, endpoints: []}]", "give `models` to a or b"),
        ("version: 2\n" + CLEAN, "version: .*Use one of: 1"),
        ("pools:\n\t- name: chat", ":2: .*not tabs"),
        (CLEAN.replace("name: ", "name:\xa0"), ":3: .*a plain space"),
        (json.dumps({"pools": [{"models": ["🦊"]}]}), "emoji as itself"),
        ("pools: !!map [a]", "not valid YAML: expected a mapping"),
        (CLEAN + "  appProtocol: =", "'=' is not allowed"),
        ("# nothing", "the file is empty"),
        ("pools: [{name: café}]".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_names_the_place_and_the_fix(content, message):
    with pytest.raises(ConfigError, match=message):
        parse(content)


@pytest.mark.parametrize(
    ("written", "parsed"),
    [
        (" http://Host.example:8000/v1/ ", ("http", "host.example", 8000, "/v1")),
        ("http://gpu-1", ("http", "gpu-1", 80, "")),
        ("HTTPS://api.example/v1beta/openai/", ("https", "api.example", 443, "/v1beta/openai")),
        ("http://[FD00:0::1]:8000", ("http", "fd00::1", 8000, "")),
        ("10.0.0.1:8000", ("", "10.0.0.1", 8000, "")),
    ],
)
def test_endpoints_are_taken_as_people_paste_them(written, parsed):
    assert parse_endpoint(written) == parsed


@pytest.mark.parametrize(
    "written",
    ["grpc://a:1", "a:1/x/../y", "a:1/x y", "a:1//x", "a:1/v1/chat/completions", "fd00::1:8000", "a:0", "a:70000", ""],
)
def test_an_endpoint_that_would_be_misread_is_refused(written):
    with pytest.raises(ValueError, match=r"address|HTTP|path"):
        parse_endpoint(written)


@pytest.mark.parametrize("written", ["https://me:secret@a/v1", "https://a/v1?key=secret"])
def test_a_secret_in_an_endpoint_is_refused_and_not_repeated(written):
    with pytest.raises(ConfigError, match="apiKeyFile") as refused:
        parse_config(f"pools: [{{name: a, endpoints: ['{written}']}}]".encode(), "f", Path())
    assert "secret" not in str(refused.value)


@pytest.mark.parametrize("written", ["10.0.1:8000", "10.0.0.010:8000", "10.0.0.256:8000", "8000:8000"])
def test_a_mistyped_ip_address_is_not_looked_up_as_a_name(written):
    with pytest.raises(ValueError, match="four numbers"):
        parse_endpoint(written)


def test_a_path_that_no_file_can_have_is_refused_before_anything_opens_it(tmp_path):
    with pytest.raises(ConfigError, match="`endpointsFile` holds a NUL"):
        parse_config(rb'pools: [{name: a, endpointsFile: "lists\01.yaml"}]', "epp.yaml", tmp_path)


def test_an_endpoints_file_may_be_in_our_shape_or_the_go_epps():
    content = b'endpoints:\n- 127.0.0.1:1\n- {name: a, namespace: x, address: "::1", port: "2", labels: {k: v}}\n'
    assert [(e.address, e.labels) for e in parse_endpoints_file("f", content)] == [
        ("127.0.0.1:1", {}),
        ("[::1]:2", {"k": "v"}),
    ]


async def test_edits_renames_and_symlink_swaps_reload_and_a_bad_version_keeps_the_last_good(tmp_path, caplog):
    path, other = tmp_path / "epp.yaml", tmp_path / "other"
    path.write_text(CLEAN)
    file = WatchedFile(path, parse)
    async with aclosing(file.changes(poll_s=0.01)) as changes:
        change = asyncio.ensure_future(anext(changes))
        path.write_text("pools: [")
        while "not valid YAML" not in caplog.text:
            await asyncio.sleep(0.01)
        assert file.value == parse(CLEAN)
        other.write_text(CLEAN.replace("chat", "renamed"))
        other.replace(path)
        assert (await change).pools[0].name == "renamed"
        other.write_text(CLEAN.replace("chat", "linked"))
        (tmp_path / "link").symlink_to(other)
        (tmp_path / "link").replace(path)
        assert (await anext(changes)).pools[0].name == "linked"


async def test_a_version_that_breaks_its_reader_is_a_bad_version_like_any_other(tmp_path, caplog):
    (path := tmp_path / "number").write_text("1")
    async with aclosing(WatchedFile(path, int).changes(poll_s=0.01)) as changes:
        change = asyncio.ensure_future(anext(changes))
        path.write_text("one")
        await eventually(lambda: "Keeping the last good version" in caplog.text or change.done())
        path.write_text("2")
        assert await change == 2


async def test_an_endpoints_file_is_followed_and_its_host_names_are_resolved(tmp_path):
    path = tmp_path / "endpoints.yaml"
    path.write_text("endpoints: [localhost:8001]")
    [pool] = parse(f"pools: [{{name: chat, endpointsFile: {path}}}]").pools
    async with aclosing(Sources(None, Resolver()).watch(pool)) as snapshots:
        assert [spec.address for spec in (await anext(snapshots)).endpoints] == ["127.0.0.1:8001"]
        path.write_text("endpoints: []")
        assert (await anext(snapshots)).endpoints == ()


def with_prometheus_headers(headers):
    return CLEAN + "  rollout: {groups: [{canary: {prometheus: {headers: " + headers + "}}}]}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("chat", "my chat"), r":2: pools\[0\].name: expected letters, digits, `.`, `_` and `-`, start"),
        (CLEAN.replace("chat", r'"chat\n"'), "name: expected letters"),
        (CLEAN + "  metrics: {path: metrics}", "path: expected a path that starts with `/`"),
        (CLEAN + "store: {url: 'valkey:6379', group: a}", "url: expected a URL that starts with redis://"),
        (with_prometheus_headers("{a b: c}"), "headers: expected a header name"),
        (with_prometheus_headers("{a: é}"), "headers: expected one line of ASCII"),
    ],
)
def test_text_of_the_wrong_form_is_told_in_words_what_is_allowed(content, message):
    with pytest.raises(ConfigError, match=message):
        parse(content)
