"""The policy in docs/policies.md, as another installed package."""

import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.support.processes import EPP
from tests.support.stack import gateway, model_servers, pool_of

PAGE = (Path(__file__).parents[2] / "docs/policies.md").read_text()


def example(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture
def installed(tmp_path):
    """The environment of a process that finds the package where pip would have put it."""
    entries = tomllib.loads(example("toml"))["project"]["entry-points"]["epp.policies"]
    entries |= {"Missing": "no_such_module:Policy", "NotAPolicy": "fewest_tokens:Signals"}
    (tmp_path / "fewest_tokens.py").write_text(example("python"))
    (metadata := tmp_path / "fewest_tokens-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: fewest-tokens\nVersion: 1\n")
    lines = [f"{name} = {target}" for name, target in entries.items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[epp.policies]", *lines]))
    return {"PYTHONPATH": str(tmp_path)}


def epp(env, *arguments):
    return subprocess.run([*EPP, *map(str, arguments)], env=os.environ | env, capture_output=True, text=True)


def test_it_serves_and_is_explained(installed):
    with (
        model_servers(3) as servers,
        gateway(pool_of(servers, traffic={"algorithm": "FewestTokens"}), env=installed) as front,
    ):
        responses = [front.chat("the same long prompt " * 100) for _ in range(5)]
        why = front.admin("explain", id=responses[-1].headers["x-request-id"])
    assert len({response.headers["x-served-by"] for response in responses}) == 1
    assert (why["by"], why["columns"][1:]) == ("FewestTokens", ["cost", "pending", "uncached"])


def test_it_is_simulated(installed, tmp_path):
    flags = "--policy=FewestTokens", "--policy=round-robin", "--workload=chat", "--load=8", "--duration=60"
    assert epp(installed, "simulate", *flags, "--json", tmp_path / "report.json").returncode == 0
    runs = json.loads((tmp_path / "report.json").read_text())["runs"]
    hits = {run["name"]: run["score"]["cache_hit_fraction"] for run in runs}
    assert hits["FewestTokens"] > hits["round-robin"]


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ("Fewest", "'Fewest' is not installed. Use one of: Auto, .*, FewestTokens"),
        ("Missing", "cannot be loaded from no_such_module:Policy: ModuleNotFoundError"),
        ("NotAPolicy", "is not a subclass of routing.policy.Policy"),
    ],
)
def test_a_policy_that_cannot_be_used_is_a_configuration_error(installed, tmp_path, algorithm, message):
    (tmp_path / "epp.yaml").write_text(f"pools: [{{name: a, endpoints: [], traffic: {{algorithm: {algorithm}}}}}]")
    assert re.search(f"epp.yaml:1: .*{message}", epp(installed, "check", tmp_path / "epp.yaml").stderr)
