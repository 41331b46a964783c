"""The shipped queries in Prometheus, over `epp demo` with its traffic."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from loadtest.harness.ports import free_port
from tests.support.processes import EPP, running, until
from tests.support.tools import program

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy/monitoring"
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")


@pytest.fixture(scope="module")
def demo():
    ports = SimpleNamespace(public=free_port(), admin=free_port(), metrics=free_port())
    flags = ["--port", ports.public, "--admin-port", ports.admin, "--metrics-port", ports.metrics, "--traffic"]
    with running([*EPP, "demo", *flags]) as process:
        process.until(lambda: "Listening on" in process.output)
        yield ports


@pytest.fixture(scope="module")
def query(demo, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    operators_labels = {"namespace": "default"} | dict.fromkeys(("container", "endpoint", "pod", "service"), "epp")
    target = {"targets": [f"127.0.0.1:{demo.metrics}"], "labels": operators_labels}
    job = {"job_name": "picker", "scrape_interval": "500ms", "static_configs": [target]}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))

    def values_of(expression):
        answer = httpx.post(f"http://{address}/api/v1/query", data={"query": expression})
        series = answer.json()["data"]["result"] if answer.status_code != 503 else []
        return [float(one["value"][1]) for one in series if one["value"][1] != "NaN"]

    with running([program("prometheus"), f"--web.listen-address={address}"], cwd=folder) as prometheus:
        prometheus.until(lambda: values_of("llm_d_epp_info"))
        yield values_of


def test_every_dashboard_query_returns_data(query):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    written = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    assert len(written) > 20
    for expression in (each.replace("$__rate_interval", "1m").replace("$job", "picker") for each in written):
        print(expression)
        until(lambda: query(expression))  # noqa: B023


def test_no_label_of_the_pickers_own_metrics_is_displaced_by_the_prometheus_operators(query):
    assert until(lambda: query("count(count by (model_server_endpoint) (epp_endpoint_set_aside))")) == [4]
    for label in "container", "endpoint", "namespace", "pod", "service":
        assert not query(f'{{__name__=~"epp_.+", exported_{label}!=""}}')


def test_the_autoscalers_see_the_demos_demand(query):
    (trigger,) = yaml.safe_load((MONITORING / "keda.yaml").read_text())["spec"]["triggers"]
    (metric,) = yaml.safe_load((MONITORING / "hpa.yaml").read_text())["spec"]["metrics"]
    until(lambda: sum(query(trigger["metadata"]["query"].replace("chat", "demo"))) > 0, timeout_s=60)
    until(lambda: sum(query(metric["external"]["metric"]["name"])) > 0)


def alerts():
    return yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]


def test_no_alert_is_true_of_a_healthy_demo_unless_the_machine_is_busy(query):
    assert {rule["alert"] for rule in alerts() if query(rule["expr"])} <= {"PickerOverloaded", "PickerCannotScrape"}


def test_every_metric_in_an_alert_is_one_that_the_picker_publishes(demo):
    published = httpx.get(f"http://127.0.0.1:{demo.metrics}/metrics").text
    source = "".join(path.read_text() for path in (ROOT / "epp").rglob("*.py"))  # For features that the demo lacks.
    names = {name for rule in alerts() for name in re.findall(r"\w*epp_\w+", rule["expr"])}
    assert [name for name in names if f"# TYPE {name} " not in published and f'"{name}"' not in source] == []


@needs_promtool
def test_promtool_accepts_the_alerts_and_each_fires_on_its_trouble(tmp_path):
    trouble = {
        "up": "1 0x30",
        "llm_d_epp_info": "1",
        'epp_refusals_total{reason="no_endpoints"}': "0+5x30",
        'epp_refusals_total{reason="saturated"}': "0+5x30",
        'epp_side_requests_total{outcome="server_error"}': "0+1x30",
        'epp_side_requests_total{outcome="ok"}': "0+9x30",
        "epp_held_requests": "3x30",
        "epp_endpoint_set_aside": "1x30",
        "epp_scrape_failures_total": "0+9x30",
        'epp_served_elsewhere_total{by="not_offered"}': "0+9x30",
        "epp_empty_side_total": "0+9x30",
        "epp_loop_lag_seconds": "1x30",
        "epp_kubernetes_sync_age_seconds": "0+60x30",
        "epp_store_connected": "0x30",
        "epp_usage_saving": "0x30",
        'epp_rollout_phase{phase="Failed"}': "1x30",
        "epp_capture_dropped_total": "0+9x30",
    }
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": f'{{alertname="{rule["alert"]}"}}', "value": 1} for rule in alerts()],
    }
    subprocess.run(["promtool", "check", "rules", MONITORING / "alerts.yaml"], check=True)
    assert_in_promtool(tmp_path, trouble, firing)


@needs_promtool
@pytest.mark.parametrize(("after", "pools"), [("30m", ["dropped", "stuck"]), ("2h", ["stuck"])])
def test_a_rollback_alerts_for_an_hour_and_a_failed_rollout_until_someone_acts(tmp_path, after, pools):
    phases = {
        'epp_rollout_phase{pool="dropped",phase="Canarying"}': "1 stale",
        'epp_rollout_phase{pool="dropped",phase="RolledBack"}': "_ 1x150",
        'epp_rollout_phase{pool="stuck",phase="Failed"}': "_ 1x150",
    }
    firing = {
        "expr": 'count by (pool) (ALERTS{alertname="PickerRolloutFailed"})',
        "eval_time": after,
        "exp_samples": [{"labels": f'{{pool="{pool}"}}', "value": 1} for pool in pools],
    }
    assert_in_promtool(tmp_path, phases, firing)


def assert_in_promtool(folder, values_by_minute, expected):
    series = [{"series": name, "values": values} for name, values in values_by_minute.items()]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [expected]}
    (folder / "test.json").write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": [case]}))
    subprocess.run(["promtool", "test", "rules", folder / "test.json"], check=True)
