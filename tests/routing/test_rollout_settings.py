import msgspec
import pytest

from epp.config.documents import read_document
from epp.config.model import Config
from routing.config.pool import PoolSettings
from routing.config.rollout import Rollout, Step
from routing.config.schema import from_plain
from tests.support.rollouts import ALL, ERRORS, analysed, canary

QUERY = {"name": "up", "query": "up", "operator": "GT", "threshold": 0}


def test_a_block_written_for_ome_is_accepted():
    text = b"""
pools:
- name: chat
  endpoints: []
  rollout:
    pairingProtocol: nixl-v2
    groups:
    - components: [engine, decoder]
      canary:
        scaleDownDelaySeconds: 30
        readyTimeout: 20m
        prometheus: {serverAddress: "http://127.0.0.1:9090", headers: {X-Scope-OrgID: a}}
        steps:
        - {capacity: 1, traffic: 0, pause: {}}
        - capacity: 25%
          traffic: 10
          pause: {duration: 5m}
          analysis:
            interval: 30s
            initialDelay: 1m
            failureLimit: 2
            onInconclusive: RollbackOnStall
            metrics: [{name: e, query: 'errors{rev="{{ .CanaryRevision }}"}', operator: LTE, threshold: "0.05"}]
        - {capacity: 100%, traffic: 100}
"""
    plan = read_document(text, "file").convert(Config).pools[0].rollout.plan
    assert [step.endpoints_needed(6) for step in plan.steps] == [1, 2, 6]
    assert plan.steps[0].pause.duration is None
    assert plan.steps[1].analysis.metrics[0].threshold == 0.05


@pytest.mark.parametrize("groups", [[], [{"components": ["engine"]}], [{"blueGreen": {}, "soak": "1m"}, {}]])
def test_blue_green_is_the_default_and_moves_everything_in_one_step(groups):
    assert from_plain({"groups": groups}, Rollout).plan.steps == (Step(100),)


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        (canary(), "1 to 20.*CanaryInvalid"),
        (canary({"traffic": 50}), "last step.*CanaryInvalid"),
        (canary({"traffic": 50}, {"traffic": 10}, ALL), "must not fall.*CanaryInvalid"),
        (canary({"traffic": 101}), "0 to 100.*CanaryInvalid"),
        (canary({"traffic": 100, "capacity": "50%"}), "100% or a count.*CanaryInvalid"),
        (canary({"traffic": 10, "capacity": "0%"}, ALL), "above 0.*CanaryInvalid"),
        (canary({"traffic": 10, "capacity": "half"}, ALL), "a count like.*CanaryInvalid"),
        (canary({"traffic": 10, "capacity": -1}, ALL), "a count like.*CanaryInvalid"),
        (canary(ALL, readyTimeout=0), "readyTimeout.*CanaryInvalid"),
        ({"groups": canary(ALL)["groups"] * 2}, "MultipleCanaryGroups"),
        ({"groups": [{"rollingUpdate": {}}]}, "needs no weights"),
        (canary(analysed(100, interval=0)), "interval.*AnalysisInvalid"),
        (canary(analysed(100, failureLimit=0)), "failureLimit.*AnalysisInvalid"),
        (canary(analysed(100, ERRORS, ERRORS)), "own `name`.*AnalysisInvalid"),
        (canary(analysed(100, ERRORS | QUERY)), "exactly one.*AnalysisInvalid"),
        (canary(analysed(100, ERRORS | {"threshold": "nan"})), "finite.*AnalysisInvalid"),
        (canary(analysed(100, QUERY | {"query": "{{.Canary}}"})), "CanaryRevision.*AnalysisInvalid"),
        (canary(analysed(100, QUERY)), "serverAddress.*AnalysisInvalid"),
        (canary(ALL, prometheus={"authRef": {"name": "a", "key": "b"}}), "tokenFile"),
        (canary(ALL, prometheus={"serverAddress": "http://me:secret@127.0.0.1"}), "no user"),
        (canary(ALL, prometheus={"serverAddress": "http://127.0.0.1:90900"}), "Port out of range"),
        (canary(ALL, prometheus={"headers": {"a": "b\r\nc: d"}}), "headers"),
    ],
)
def test_a_plan_that_cannot_work_is_refused_with_its_reason(written, complaint):
    with pytest.raises(msgspec.ValidationError, match=complaint):
        from_plain(written, Rollout)


def test_a_rollout_never_silently_replaces_a_split():
    pool = {"name": "a", "rollout": {}, "traffic": {"split": {"label": "cluster", "weights": {"east": 1}}}}
    with pytest.raises(msgspec.ValidationError, match=r"traffic\.split"):
        from_plain(pool, PoolSettings)
