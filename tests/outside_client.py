"""Plays one trace through `epp gateway` with NVIDIA's AIPerf and with `epp load`, and checks that they agree.

python -m tests.outside_client --aiperf PROGRAM --tokenizer NAME --url http://127.0.0.1:8001
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

import cyclopts
import httpx

from loadtest.workloads.traces import MOONCAKE_BLOCK_TOKENS
from tests.support.processes import EPP
from tests.support.stack import gateway

TOLERANCE = 0.1
TOKEN_TOLERANCE = 0.02  # AIPerf counts with its own tokenizer, and `epp load` takes the server's word.
# Each figure's name in our score and in AIPerf's export, and how many of its units make one of ours.
FIGURES = [
    ("requests", "request_count", "avg", 1),
    ("mean_input_tokens", "input_sequence_length", "avg", 1),
    ("mean_output_tokens", "output_sequence_length", "avg", 1),
    ("mean_ttft_s", "time_to_first_token", "avg", 1000),
    ("p50_ttft_s", "time_to_first_token", "p50", 1000),
    ("mean_token_s", "inter_token_latency", "avg", 1000),
    ("mean_latency_s", "request_latency", "avg", 1000),
]


def write_trace(path, rate, seconds):
    """No two prompts share a prefix, and each client makes its own text, so neither finds the other's cache."""
    rng = Random(1)
    at_s = 0
    with path.open("w") as file:
        while at_s < seconds:
            tokens = rng.randint(1000, 8000)
            blocks = [rng.getrandbits(31) for _ in range(0, tokens, MOONCAKE_BLOCK_TOKENS)]
            line = {"timestamp": round(at_s * 1000), "input_length": tokens, "output_length": rng.randint(50, 200)}
            print(json.dumps(line | {"hash_ids": blocks}), file=file)
            at_s += 0.001 + rng.expovariate(rate)


def run_aiperf(program, tokenizer, url, trace):
    model = httpx.get(f"{url}/v1/models").json()["data"][0]["id"]
    flags = [
        *("--url", url, "--model", model, "--endpoint-type", "chat", "--streaming", "--tokenizer", tokenizer),
        *("--input-file", trace, "--custom-dataset-type", "mooncake_trace", "--fixed-schedule"),
        *("--extra-inputs", "ignore_eos:true", "--artifact-dir", trace.parent, "--ui", "none", "--workers-max", "1"),
        # By default it also asks ports 9400 and 9401 for GPU metrics, and scrapes the server.
        *("--no-gpu-telemetry", "--no-server-metrics"),
    ]
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    ran = subprocess.run([program, "profile", *flags], env=quiet, cwd=trace.parent, capture_output=True, text=True)
    if ran.returncode:
        sys.exit(f"FAILED: AIPerf ended with status {ran.returncode}.\n{ran.stdout[-3000:]}{ran.stderr[-3000:]}")
    return json.loads((trace.parent / "profile_export_aiperf.json").read_text())


def run_epp_load(url, trace):
    report = trace.parent / "load.json"
    subprocess.run([*EPP, "load", url, "--workload", trace, "--warm-up=0", "--json", report], check=True)
    return json.loads(report.read_text())["runs"][0]["score"]


def main(*, aiperf: Path, tokenizer: str, url: tuple[str, ...], rate: float = 2, seconds: float = 60):
    """Give AIPerf's program, the name of the tokenizer on Hugging Face, and the URL of each model server."""
    with tempfile.TemporaryDirectory() as folder, gateway({"name": "real", "endpoints": url}) as front:
        trace = Path(folder, "trace.jsonl")
        write_trace(trace, rate, seconds)
        ours = run_epp_load(front.url, trace)
        theirs = run_aiperf(aiperf.absolute(), tokenizer, front.url, trace)
    print(f"\n{'':20}{'epp load':>12}{'AIPerf':>12}{'Apart':>9}")
    apart = []
    for figure, metric, statistic, units in FIGURES:
        value = theirs[metric][statistic] / units
        difference = ours[figure] / value - 1
        print(f"{figure:20}{ours[figure]:12.5g}{value:12.5g}{difference:+9.1%}")
        if abs(difference) > (TOLERANCE if figure.endswith("_s") else TOKEN_TOLERANCE):
            apart.append(figure)
    if apart:
        sys.exit(f"FAILED: the clients disagree on {', '.join(apart)}.")
    print(f"OK: times agree within {TOLERANCE:.0%}, and counts within {TOKEN_TOLERANCE:.0%}.")


if __name__ == "__main__":
    cyclopts.run(main)
