"""The Go EPP and this picker, given the same files, loads and prompts, choose the same endpoints and report alike.

Collected only when $GO_EPP is the path of its binary. It listens on every interface, so it needs a network of its own:

    GO_EPP=PATH unshare -rn sh -c 'ip link set lo up && .venv/bin/pytest tests/e2e/test_go_epp*.py -rP'
"""

import json
import random
import re
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack

import httpx
import pytest

from loadtest.harness.ports import free_port
from tests.support import extproc, go_configs
from tests.support.beside_go import BINARY, OURS, both, engines_with, picker, request, scraped
from tests.support.observed import Page
from tests.support.processes import EPP, until

__test__ = bool(BINARY)
ROLE = "llm-d.ai/role"
ROUNDS, PROMPTS_PER_ROUND = 12, 5
PROMPT_BYTES = 8000
# By the Go EPP's own scores: the best must lead by this much. The pickers cut prompts into blocks of different sizes.
CLEAR = 0.25
CLEAR_TOKENS = 400 / 4_194_304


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
        if engine.labels[ROLE] == "prefill":
            rank = prefill_ranks.pop()
            engine.report(4 * rank, 0.3 * rank, "")
        else:
            waiting = rng.choice([0, 0, 2, 5, 20])
            # With nothing running, a full cache would be a fault, which only this picker avoids.
            engine.report(waiting, rng.randrange(100) / 100, rng.choice(["sql", "a", "a,b"]), running=1)
    scraped(engines)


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

    with engines_with(tmp_path, *({ROLE: role} for role in roles)) as engines, both(config, tmp_path) as (go, ours):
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

    with engines_with(tmp_path, {}) as [engine]:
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
