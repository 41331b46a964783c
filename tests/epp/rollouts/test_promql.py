import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from epp.rollouts.promql import MAX_ANSWER_BYTES, query_all
from loadtest.harness.ports import free_port
from routing.config.rollout import Metric, Prometheus
from tests.support.rollouts import prometheus

HOSTILE = ["1.10+a", 'a"} or vector(1) #', "a'b\\", "é\n(", "{{.StableRevision}}"]
TWO_SERIES = 'vector(1) or label_replace(vector(5), "a", "b", "", "") or label_replace(vector(NaN), "a", "c", "", "")'


@pytest.fixture(scope="module")
def server():
    with prometheus() as address:
        yield Prometheus(address)


async def ask(server, query, operator="LT", revision="v2"):
    values = {"CanaryRevision": revision, "Namespace": None}
    [result] = await query_all(server, [Metric("m", operator, 3, query)], values)
    return result


@pytest.mark.parametrize(
    ("query", "operator", "passed", "value"),
    [("2", "LT", True, 2), ("vector(3)", "LT", False, 3), (TWO_SERIES, "LTE", False, 5), (TWO_SERIES, "GT", False, 1)],
)
async def test_the_worst_finite_series_is_compared(server, query, operator, passed, value):
    result = await ask(server, query, operator)
    assert (result.passed, result.value) == (passed, value)


@pytest.mark.parametrize(
    ("query", "why"),
    [
        ("no_such_metric", "no number"),
        ("vector(1) / 0", "no number"),
        ("sum(", "refused the query"),
        ("up[1m]", "a matrix"),
        ('"2"', "a string"),
        ('up{namespace="{{.Namespace}}"}', "has no value"),
        ("{{.CanaryRevision}}", "double quotes"),
    ],
)
async def test_what_gives_no_number_is_inconclusive(server, query, why):
    result = await ask(server, query, revision="vector(1)")
    assert result.passed is None
    assert why in result.message


@pytest.mark.parametrize("quote", "\"'`")
@pytest.mark.parametrize("revision", HOSTILE)
async def test_a_revision_stays_text_in_a_string(server, quote, revision):
    def labelled(literal):
        return f'label_replace(vector(2), "r", {literal}, "", "")'

    exact = '"' + "".join(f"\\u{ord(character):04x}" for character in revision) + '"'
    query = f"{labelled(quote + '{{.CanaryRevision}}' + quote)} # it's\n and {labelled(exact)}"
    assert (await ask(server, query, revision=revision)).value == 2


@pytest.mark.parametrize("revision", HOSTILE)
async def test_a_revision_is_escaped_in_a_regular_expression(server, revision):
    assert (await ask(server, 'absent(x{r=~"{{.CanaryRevision}}"})', revision=revision)).value == 1


async def test_an_answer_that_lacks_a_stores_series_is_inconclusive():
    with prometheus(remote_read=[{"url": f"http://127.0.0.1:{free_port()}", "read_recent": True}]) as address:
        result = await ask(Prometheus(address), "sum(errors) or vector(0)")
    assert result.passed is None
    assert "may be incomplete" in result.message


async def test_a_server_that_is_down_is_inconclusive():
    assert "no answer" in (await ask(Prometheus(f"http://127.0.0.1:{free_port()}"), "1")).message


async def test_a_host_name_that_cannot_be_encoded_is_inconclusive():
    assert "no answer" in (await ask(Prometheus("http://xn--"), "1")).message


ODD_BODIES = {
    "large": b" " * (MAX_ANSWER_BYTES + 1),
    "deep": b"[" * 500_000,
    "huge": b'{"status": "success", "data": {"resultType": "scalar", "result": [0, %d]}}' % 10**400,
    "hint": b'{"status": "success", "warnings": ["PromQL info: metric might not be a counter"], '
    b'"data": {"resultType": "scalar", "result": [0, "2"]}}',
    "histogram": b'{"status": "success", "data": {"resultType": "vector", '
    b'"result": [{"value": [0, "1"]}, {"histogram": [0, {"count": "1", "sum": "9"}]}]}}',
}


@pytest.fixture
def impostor():
    """Redirects to itself, with the odd body that the path names, and lists the requests that it gets."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["authorization"], self.headers["x-scope-orgid"]))
            self.send_response(307)
            self.send_header("location", "/elsewhere")
            self.end_headers()
            self.wfile.write(ODD_BODIES.get(self.path.split("/")[1], b""))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", seen
        http.shutdown()


async def test_the_token_goes_to_the_server_and_to_no_redirect_or_proxy(impostor, tmp_path, monkeypatch):
    address, seen = impostor
    monkeypatch.setenv("http_proxy", address)  # A proxied request would show as a whole URL.
    monkeypatch.setenv("no_proxy", "")
    (tmp_path / "token").write_text("s3cret\r\n")
    result = await ask(Prometheus(f"{address}/prefix/", str(tmp_path / "token"), {"X-Scope-OrgID": "a"}), "1")
    assert seen == [("/prefix/api/v1/query?query=1", "Bearer s3cret", "a")]
    assert "answered 307" in result.message


async def test_an_answer_is_read_only_up_to_a_bound(impostor):
    assert "larger than" in (await ask(Prometheus(f"{impostor[0]}/large"), "1")).message


@pytest.mark.parametrize("body", ["deep", "huge"])
async def test_an_answer_that_cannot_be_decoded_is_inconclusive(impostor, body):
    assert "no query result" in (await ask(Prometheus(f"{impostor[0]}/{body}"), "1")).message


async def test_a_hint_among_the_warnings_spoils_no_answer(impostor):
    assert (await ask(Prometheus(f"{impostor[0]}/hint"), "1")).passed


async def test_a_native_histogram_is_inconclusive_with_the_fix(impostor):
    assert "histogram_quantile" in (await ask(Prometheus(f"{impostor[0]}/histogram"), "1")).message
