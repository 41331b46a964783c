"""Rollout settings, as they are written in a configuration file, and a real Prometheus to judge by."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from loadtest.harness.ports import free_port
from tests.support.processes import running
from tests.support.tools import program

ERRORS = {"name": "errors", "measure": "ErrorRate", "operator": "LTE", "threshold": "0.05"}
PACE = {"name": "pace", "measure": "TimePerOutputToken", "relativeToStable": True, "operator": "LT", "threshold": 2}
FIRST_TOKEN = {**PACE, "name": "first token", "measure": "TimeToFirstToken"}
ALL = {"traffic": 100}


def canary(*steps, stable=None, **fields):
    return {"stableRevision": stable, "groups": [{"canary": {"steps": steps, **fields}}]}


def analysed(traffic, *metrics, bake=None, **fields):
    analysis = {"interval": 10, "failureLimit": 1, "metrics": metrics or [ERRORS], **fields}
    return {"traffic": traffic, "capacity": 1, "analysis": analysis, "pause": {"duration": bake}}


def manual(traffic):
    return {"traffic": traffic, "capacity": 1, "pause": {}}


@contextmanager
def prometheus(*targets, **settings):
    """Scrapes each `host:port` five times a second. Gives its address."""
    listen = f"127.0.0.1:{free_port()}"
    job = {"job_name": "picker", "scrape_interval": "200ms", "static_configs": [{"targets": targets}]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prometheus.yml").write_text(json.dumps({"scrape_configs": [job], **settings}))
        with running([program("prometheus"), f"--web.listen-address={listen}"], cwd=folder) as process:
            process.until(lambda: httpx.get(f"http://{listen}/-/ready").is_success)
            yield f"http://{listen}"
