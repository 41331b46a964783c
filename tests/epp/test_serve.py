import json
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from epp.cli.flags import parse_flags
from epp.cli.serve import given_by, options_from
from epp.common.errors import ConfigError
from epp.config.loading import current, load_config
from epp.config.options import Options, Tls
from epp.engines.metrics import read_load
from loadtest.harness.ports import free_port
from tests.support.processes import EPP, listens, running

POOL = ["--pool-name", "chat"]
QUIET = "--host 127.0.0.1 --grpc-port 0 --grpc-health-port off --metrics-port off --admin-port off --shutdown-delay 0"


@pytest.fixture(autouse=True)
def _bare_environment(monkeypatch):
    for name in "NAMESPACE", "EPP_ADMIN_TOKEN", "EPP_CONFORMANCE":
        monkeypatch.delenv(name, raising=False)


def read(*arguments):
    """What `epp serve` would run with."""
    flags = parse_flags(list(map(str, arguments)))
    config = current(load_config(flags.config_file, given_by(flags), flags.config_text))
    return options_from(flags, config), config


def test_the_defaults_are_the_go_epps_with_our_algorithm():
    options, config = read(*POOL)
    assert options == replace(Options(), host="", tls=Tls(), metrics_auth=True)
    assert (config.pools[0].inference_pool, config.pools[0].traffic.algorithm) == ("chat", "Auto")
    assert not config.conformance


@pytest.mark.parametrize(
    "arguments",
    [
        ["--pool-name", "chat", "--secure-serving=false", "--v=4"],
        ["", "--pool-name=chat", "", "--secure-serving=0", "-v", "4", "--cert-path", "", ""],
        ["-poolName", "chat", "-secureServing=False", "-v4"],
        ["--secure-serving", "--pool-name", "chat", "--secure-serving=f", "--zap-log-level", "debug"],
    ],
)
def test_every_spelling_that_go_takes_means_the_same(arguments):
    flags = parse_flags(arguments)
    assert (flags.pool_name, flags.secure_serving, flags.log_level, flags.cert_path) == ("chat", False, "debug", None)


@pytest.mark.parametrize(
    ("arguments", "taking_new_s", "finishing_open_s"),
    [
        ("--drain-timeout 30s", 30, 120),
        ("--drain-timeout 0", 0, 120),
        ("--shutdown-delay 0 --drain-timeout 30s --shutdown-timeout 1m", 0, 60),
    ],
)
def test_the_go_epps_drain_timeout_is_for_new_requests_and_cuts_no_open_one(arguments, taking_new_s, finishing_open_s):
    options, _ = read(*POOL, *arguments.split())
    assert (options.shutdown_delay_s, options.shutdown_timeout_s) == (taking_new_s, finishing_open_s)


def test_log_levels_are_settled_as_in_go():
    assert parse_flags([*POOL, "--zap-log-level=error", "--v=4"]).log_level == "error"
    assert parse_flags([*POOL, "--v=-1"]).log_level == "info"


def test_config_text_may_open_with_a_document_marker():
    assert read(*POOL, "--config-text", "---\nrevealEndpoint: true")[1].reveal_endpoint


def test_flags_that_ask_for_protection_are_honoured():
    suites = "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384"
    options, _ = read(
        *POOL,
        *f"--cert-path /c --tls-min-version VersionTLS13 --tls-cipher-suites {','.join(suites)}".split(),
        *["--metrics-cert-dir", "/m", "--metrics-client-ca-file", "/ca"],
    )
    assert options.tls == Tls(Path("/c"), "1.3", suites)
    assert (options.metrics_tls.cert_dir, options.metrics_client_ca) == (Path("/m"), Path("/ca"))


def test_tokens_and_elections_apply_on_kubernetes_only():
    on, _ = read(*POOL, "--leader-service", "picker")
    off, _ = read("--endpoint", "127.0.0.1:1", "--ha-enable-leader-election")
    assert (on.metrics_auth, on.leader_election, off.metrics_auth, off.leader_election) == (True, True, False, False)
    assert not read(*POOL, "--metrics-endpoint-auth=false")[0].metrics_auth


def test_the_admin_token_comes_from_a_file_or_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("EPP_ADMIN_TOKEN", "from-environment")
    (file := tmp_path / "token").write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    assert read(*POOL)[0].admin_token == "from-environment"
    assert read(*POOL, "--admin-token-file", file)[0].admin_token == "from-file"
    file.write_text("\n")
    with pytest.raises(ConfigError, match="expected the admin token"):
        read(*POOL, "--admin-token-file", file)


def test_conformance_is_turned_on_by_a_flag_or_the_environment(monkeypatch):
    assert read(*POOL, "--conformance")[1].conformance
    for value, expected in ("true", True), ("false", False):
        monkeypatch.setenv("EPP_CONFORMANCE", value)
        assert read(*POOL)[1].conformance is expected


def test_a_selector_and_the_older_metrics_flags_reach_the_pool(monkeypatch):
    monkeypatch.setenv("NAMESPACE", "models")
    _, config = read(
        *["--endpoint-selector", "app=a,env in (b,c)", "--endpoint-target-ports", "8000,8001,8000"],
        *["--model-server-metrics-scheme=https", "--total-queued-requests-metric", "jobs", "--lora-info-metric", ""],
    )
    [pool] = config.pools
    assert (pool.pods.selector, pool.pods.ports, pool.namespace) == ("app=a,env in (b,c)", (8000, 8001), "models")
    assert (pool.metrics.scheme, pool.metrics.insecure_skip_verify) == ("https", True)
    assert (pool.metrics.names[0].queued, pool.metrics.names[0].running) == ("jobs", None)


def test_the_older_metrics_flags_for_a_known_engine_keep_its_other_names():
    flag = "--total-queued-requests-metric=sglang:num_queue_reqs{tp_rank=0}"
    page = b'sglang:num_queue_reqs{tp_rank="0"} 3\nsglang:num_queue_reqs{tp_rank="1"} 3\nsglang:num_running_reqs 2\n'
    assert read_load(page, read(*POOL, flag)[1].pools[0].metrics.names) == read_load(page)


def test_our_format_takes_its_pool_from_a_platforms_fixed_flags():
    [pool] = read(*POOL, "--config-text", "pools: [{name: mine, warmUp: 5s}]")[1].pools
    assert (pool.name, pool.inference_pool, pool.warm_up) == ("mine", "chat", 5)


def test_paths_in_a_file_are_relative_to_it_even_behind_a_symlink(tmp_path):
    (tmp_path / "..data").mkdir()
    (tmp_path / "..data/epp.yaml").write_text(
        "pools: [{name: a, endpointsFile: e.yaml, objectives: {aFile: 1}}]\ndataCapture: {directory: out}"
    )
    (tmp_path / "epp.yaml").symlink_to("..data/epp.yaml")
    _, config = read("--config-file", tmp_path / "epp.yaml")
    assert config.pools[0].endpoints_file == str(tmp_path / "e.yaml")
    assert config.data_capture.directory == str(tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to route to"),
        (["--secure-servng=false"], "unknown flag --secure-servng. The nearest is --secure-serving"),
        (["--secure-serving", "false"], "'false' belongs to no flag"),
        (["--secure-serving=no"], "--secure-serving: 'no' is neither true nor false"),
        (["--pool-name", "--v=1"], "--pool-name needs a value"),
        (["--grpc-port", "70000"], "--grpc-port: '70000' is not a port"),
        (["--drain-timeout", "soon"], "'soon' is not a duration"),
        (["--host", "127.0.0.1:9002"], "--host: .* with no port"),
        (["--admin-host", "http://localhost"], "--admin-host: .* is not a host"),
        (["--endpoint", "a:1", "--endpoint", "http://a:1"], "^--endpoint: .*listed 2 times"),
        (["--endpoint", "grpc://a:1"], "--endpoint: .*HTTP or HTTPS"),
        (["--endpoint", "://a:1"], "--endpoint: .*no scheme"),
        (["--pool-group", "inference.networking.x-k8s.io"], "epp doctor"),
        (["--endpoint-selector", "app=a"], "needs --endpoint-target-ports"),
        (["--config-file", "a", "--config-text", "b"], "not both"),
        ([*POOL, "--metrics-client-ca-file", "ca"], "needs --metrics-cert-dir"),
        ([*POOL, "--config-text", "pools: [{name: a, endpoints: []}]"], "both the flags and this file"),
        (["--config-text", "{apiVersion: llm-d.ai/v1, kind: EndpointPickerConfig}"], "names no endpoints"),
        (["--config-text", "kind: InferenceService"], "epp import"),
        (["--config-text", "[a]"], "expected keys"),
    ],
)
def test_a_bad_command_line_is_refused_with_its_cause(arguments, message):
    with pytest.raises(ConfigError, match=message):
        read(*arguments)


def test_an_ipv6_host_may_be_in_brackets():
    assert read(*POOL, "--host", "[::1]")[0].host == "::1"


def test_help_needs_no_command_line_framework():
    script = "import sys, atexit; atexit.register(lambda: print('cyclopts' in sys.modules)); import epp.__main__"
    lines = subprocess.check_output([sys.executable, "-c", script, "serve", "--help"], text=True).splitlines()
    assert lines[0].startswith("usage: epp serve")
    assert lines[-1] == "False"


def test_flags_with_no_meaning_are_logged_once():
    command = [*EPP, *QUIET.split(), "--endpoint", "127.0.0.1:1", "--enable-pprof", "--refresh-metrics-interval", "1s"]
    with running(
        [*command, "--zap-encoder", "json", "--config-text", "pools: [{name: a, metrics: {enabled: false}}]"]
    ) as picker:
        picker.until(lambda: "--enable-pprof" in picker.output)
        [line] = [json.loads(line) for line in picker.output.splitlines() if "Ignoring" in line]
    assert "--refresh-metrics-interval" in line["message"]


def test_a_second_ctrl_c_does_not_wait_for_the_drain():
    flags = ["--shutdown-delay=1h", "--endpoint", f"127.0.0.1:{free_port()}", "--grpc-port", port := free_port()]
    with running([*EPP, *QUIET.split(), *flags]) as picker:
        picker.until(lambda: listens(port))
        picker.send_signal(signal.SIGINT)
        picker.until(lambda: "Stopping" in picker.output)
        picker.send_signal(signal.SIGINT)
        assert picker.wait(30) == -signal.SIGINT
