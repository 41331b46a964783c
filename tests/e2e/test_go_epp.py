"""The Go EPP and this picker, given the same files, loads and prompts, choose the same endpoints and report alike.

Collected only when $GO_EPP is the path of its binary. It listens on every interface, so it needs a network of its own:

    GO_EPP=PATH unshare -rn sh -c 'ip link set lo up && .venv/bin/pytest tests/e2e/test_go_epp.py -rP'
"""

import json
import os
import random
import re
import subprocess
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest

from loadtest.harness.ports import free_port
from tests.support import extproc, go_configs
from tests.support.go_configs import plugin
from tests.support.observed import Page
from tests.support.picker_client import exchange, plain_channel
from tests.support.processes import EPP, listens, running, until

BINARY = os.environ.get("GO_EPP")
__test__ = bool(BINARY)
OURS = [*EPP, "--host=127.0.0.1", "--admin-port=off"]
ROUNDS, PROMPTS_PER_ROUND = 12, 5
PROMPT_BYTES = 8000
# By the Go EPP's own scores: the best must lead by this much. The pickers cut prompts into blocks of different sizes.
CLEAR = 0.25
CLEAR_TOKENS = 400 / 4_194_304


class Engine(ThreadingHTTPServer):
    """Publishes whatever load the script says. Each picker scrapes a path of its own, so that reads can be counted."""

    def __init__(self, host, role):
        super().__init__((host, 0), _Metrics)
        self.host, self.role, self.address = host, role, f"{host}:{self.server_port}"
        self.report(0, 0, "")
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def report(self, waiting, kv_use, adapters):
        lora = f'max_lora="2",running_lora_adapters="{adapters}",waiting_lora_adapters=""'
        gauges = {"num_requests_waiting": waiting, "num_requests_running": 0, "kv_cache_usage_perc": kv_use}
        lines = [f"# TYPE vllm:{name} gauge\nvllm:{name} {value}\n" for name, value in gauges.items()]
        self.page = "".join([*lines, f"# TYPE vllm:lora_requests_info gauge\nvllm:lora_requests_info{{{lora}}} 1\n"])
        self.reads = Counter()


class _Metrics(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.reads[self.path] += 1
        page = self.server.page.encode()
        self.wfile.write(
            b"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n%s" % (len(page), page)
        )


@contextmanager
def picker(name, command, config, folder, metrics_port=None):
    assert [nic for nic, state in psutil.net_if_stats().items() if state.isup] == ["lo"], __doc__
    files = plugin("file-discovery", path=str(folder / "endpoints.json"))
    own = [entry for entry in config["plugins"] if entry["type"] != "metrics-data-source"]
    config = config | {
        "plugins": [*own, files, plugin("metrics-data-source", path=f"/{name}")],
        "dataLayer": {"discovery": {"pluginRef": "file-discovery"}},
    }
    flags = ["--pool-name=local", "--secure-serving=false", "--tracing=false", "--emit-endpoint-scores", "--v=0"]
    flags.append("--allow-experimental-plugins")
    ports = ["--grpc-port", port := free_port(), "--grpc-health-port", free_port()]
    ports += ["--metrics-port", metrics_port or free_port(), "--metrics-endpoint-auth=false"]
    with running([*command, *flags, *ports, "--config-text", json.dumps(config)]) as process:
        process.until(lambda: listens(port))
        with plain_channel(port) as channel:
            yield channel


@contextmanager
def request(channel, prompt, on=None, answer=b"{}"):
    """Yields the pick. The request has no answer until the block ends."""
    subset = on and [on.address]
    body = json.dumps({"model": "sql", "prompt": prompt}).encode()
    messages = (
        extproc.request_headers("/v1/completions", {"x-request-id": os.urandom(8).hex()}),
        extproc.request_body(body, subset=subset),
    )
    with exchange(channel, *messages) as (say, replies):
        yield next(replies)
        say(extproc.response_headers(content_type="application/json"), extproc.response_body(answer, end=True))
        assert any(reply.kind == "response_body" for reply in replies)


def pick(channel, history, held, prompt):
    with ExitStack() as open_requests:
        for engine, text in history:
            with request(channel, text, on=engine):
                pass
        for engine, text in held:
            open_requests.enter_context(request(channel, text, on=engine))
        time.sleep(0.05)  # The Go EPP indexes a prompt in the background.
        with request(channel, prompt) as reply:
            return reply


def report_loads(engines, rng):
    prefill_ranks = rng.sample(range(3), 3)  # The Go EPP does not publish these scores, so the margin is built in.
    for engine in engines:
        if engine.role == "prefill":
            rank = prefill_ranks.pop()
            engine.report(4 * rank, 0.3 * rank, "")
        else:
            engine.report(rng.choice([0, 0, 2, 5, 20]), rng.randrange(100) / 100, rng.choice(["sql", "a", "a,b"]))
    until(lambda: all(engine.reads[path] >= 2 for engine in engines for path in ("/go", "/ours")))


@pytest.mark.parametrize(
    ("name", "holds", "margin"),
    [
        ("LLM_D_CHART", False, CLEAR),
        ("KAITO", False, CLEAR),
        ("KSERVE", False, CLEAR),
        ("KSERVE_LORA", False, CLEAR),
        ("KSERVE_PREFILL", True, CLEAR),
        ("LLM_D_PAYLOAD_AGNOSTIC", True, CLEAR),
        ("OPTIMIZED_BASELINE", True, CLEAR_TOKENS),
    ],
)
def test_both_choose_the_same_endpoint_wherever_the_margin_is_clear(name, holds, margin, tmp_path, capsys):
    """With `holds`, some requests are still open at each pick. That is for scorers that count those in both pickers."""
    rng, config = random.Random(name), getattr(go_configs, name)
    roles = ["decode"] * 4 + ["prefill"] * 3 * (name == "KSERVE_PREFILL")
    # Whether the Go EPP's token load credits a partial match varies from one start to the next: it does not order
    # its two producers. So that configuration gets only matches that its filter decides on.
    cached_shares = [0, 0.95] if name == "OPTIMIZED_BASELINE" else [0, 0.3, 0.6, 0.95]
    outcomes = []

    def text(size):
        return rng.randbytes(size // 2).hex()

    with ExitStack() as stack:
        engines = [stack.enter_context(Engine(f"127.0.0.{n + 2}", role)) for n, role in enumerate(roles)]
        for engine in engines:
            stack.callback(engine.shutdown)
        listed = [
            {"name": e.host, "address": e.host, "port": str(e.server_port), "labels": {"llm-d.ai/role": e.role}}
            for e in engines
        ]
        (tmp_path / "endpoints.json").write_text(json.dumps({"endpoints": listed}))
        go = stack.enter_context(picker("go", [BINARY], config, tmp_path))
        ours = stack.enter_context(picker("ours", OURS, config, tmp_path))
        for _ in range(ROUNDS):
            report_loads(engines, rng)
            for _ in range(PROMPTS_PER_ROUND):
                prompt, decoders = text(PROMPT_BYTES), rng.sample(engines[:4], 4)
                # Each has seen a part of the prompt, or in a third of the cases none has.
                shares = [0] * 4 if rng.random() < 1 / 3 else rng.choices(cached_shares, k=4)
                history = [
                    (e, prompt[: int(PROMPT_BYTES * s)] + text(600)) for e, s in zip(decoders, shares, strict=True)
                ]
                held = [(rng.choice(decoders), text(rng.choice([2000, 6000]))) for _ in range(6 * holds)]
                outcomes.append((pick(go, history, held, prompt), pick(ours, history, held, prompt)))
    capsys.readouterr()

    def lead(reply):
        scores = sorted(reply.metadata["envoy.lb"][f"{extproc.DESTINATION}-scores"].values(), reverse=True)
        return scores[0] - scores[1] if len(scores) > 1 else float("inf")

    def chosen(reply):
        return reply.destination, reply.headers.get("x-prefiller-host-port")

    clear = [(chosen(theirs), chosen(mine)) for theirs, mine in outcomes if lead(theirs) >= margin]
    print(f"{name}: {sum(a == b for a, b in clear)} of {len(clear)} clear picks agree, out of {len(outcomes)}")
    assert [mine for _, mine in clear] == [theirs for theirs, _ in clear]
    assert len(clear) >= len(outcomes) / 3
    assert len({destination for (destination, _), _ in clear}) == 4


def test_every_flag_of_the_go_epp_is_one_of_ours():
    def flags_of(*command):
        shown = subprocess.run([*command, "--help"], capture_output=True, text=True)
        return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", shown.stdout + shown.stderr))

    assert flags_of(BINARY) - flags_of(*EPP, "serve") == {"--pool-group", "--zap-log-level"}  # Taken, but not shown.


def test_metrics_that_both_have_share_their_labels_buckets_and_counts(tmp_path):
    usage = {"prompt_tokens": 100, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 64}}
    config = go_configs.LLM_D_CHART | {"featureGates": ["flowControl"]}

    def page_of(name, command):
        with picker(name, command, config, tmp_path, port := free_port()) as channel:
            until(lambda: engine.reads[f"/{name}"] >= 2)
            with request(channel, "x" * 2000, answer=json.dumps({"usage": usage}).encode()):
                pass

            def full_page():  # The Go EPP sets some gauges on a timer.
                page = Page(httpx.get(f"http://127.0.0.1:{port}/metrics").text)
                late = "request_duration_seconds_count", "ready_endpoints", "prefix_indexer_size"
                return all(page(f"llm_d_epp_{metric}") for metric in late) and page

            return until(full_page)

    def shapes(page):
        found = defaultdict(set)
        for sample in page.samples:
            if sample.name.startswith(("llm_d_epp_", "inference_")):
                labels = frozenset(sample.labels) - {"plugin_name", "plugin_type"}
                found[sample.name].add((labels, sample.labels.get("le")))
        return found

    with Engine("127.0.0.2", "decode") as engine, ExitStack() as stack:
        stack.callback(engine.shutdown)
        listed = [{"name": "a", "address": engine.host, "port": str(engine.server_port)}]
        (tmp_path / "endpoints.json").write_text(json.dumps({"endpoints": listed}))
        go, ours = page_of("go", [BINARY]), page_of("ours", OURS)
    theirs, mine = shapes(go), shapes(ours)
    assert len(mine) > 60
    assert mine == {name: theirs[name] for name in mine}
    for name in "request_total", "request_size_bytes_sum", "request_cached_tokens_sum", "scheduler_attempts_total":
        [our_sample], [their_sample] = ours.series(f"llm_d_epp_{name}"), go.series(f"llm_d_epp_{name}")
        for sample in our_sample, their_sample:
            sample.labels.pop("namespace", None)  # Off Kubernetes ours is empty, and theirs `default`.
        assert our_sample == their_sample
    print(f"{len(mine)} names of series have the Go EPP's labels and buckets")
