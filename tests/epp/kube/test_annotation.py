import pytest

from epp.common.errors import ConfigError
from epp.config.model import PoolConfig
from epp.kube.annotation import Annotation, annotated
from routing.config.schema import from_plain

HASHED = {"algorithm": "ConsistentHash", "consistentHash": {"type": "SourceIP"}}
SPLIT = {"label": "revision", "weights": {"v1": 1}}


def pool(**settings):
    return from_plain({"name": "pool", "inferencePool": "pool", **settings}, PoolConfig)


@pytest.mark.parametrize("text", [None, "", " \n", "{}"])
def test_an_empty_annotation_changes_nothing(text):
    assert annotated(pool(traffic=HASHED), text) == pool(traffic=HASHED)


def test_keys_that_are_not_given_keep_their_configured_values():
    configured = pool(traffic=HASHED, queue={"flowControl": True, "maxBytes": "128Mi"})
    changed = annotated(
        configured, '{"traffic": {"split": {"label": "revision", "weights": {"v1": 1}}}, "queue": {"maxWait": "5s"}}'
    )
    queue = {"flowControl": True, "maxBytes": "128Mi", "maxWait": "5s"}
    assert changed == pool(traffic=HASHED | {"split": SPLIT}, queue=queue)


def test_another_algorithm_drops_only_the_block_of_the_configured_one():
    changed = annotated(pool(traffic=HASHED | {"split": SPLIT}), "traffic: {algorithm: Auto}")
    assert changed == pool(traffic={"split": SPLIT})


def test_a_rollout_replaces_the_configured_one_whole():
    steps = [{"traffic": 100}]
    configured = pool(rollout={"groups": [{"canary": {"steps": steps, "prometheus": {"tokenFile": "/token"}}}]})
    assert annotated(configured, "limits: {maxQueueSize: 3}").rollout == configured.rollout
    assert annotated(configured, "rollout: {revisionLabel: build}") == pool(rollout={"revisionLabel": "build"})


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("Auto", "expected settings"),
        ("traffic: [", "not valid YAML"),
        ("traffic: Auto", "traffic: Expected `object`"),
        ("limits: {}\nendpointsFile: /etc/passwd", ":2: endpointsFile: cannot be set here"),
        ("traffic:\n  algoritm: Auto", ":2: traffic.algoritm: unknown key. Write `algorithm`"),
        ("rollout: {}\ntraffic: {split: {label: a, weights: {b: 1}}}", "remove it or `traffic.split`"),
        (
            "rollout: {groups: [{canary: {steps: [{traffic: 100}], prometheus: {tokenFile: /token}}}]}",
            "`tokenFile` names a file",
        ),
    ],
)
def test_a_bad_annotation_is_refused_with_its_cause(text, problem):
    with pytest.raises(ConfigError, match="annotation inference-picker/settings of pool pool") as refused:
        annotated(pool(), text)
    assert problem in str(refused.value)


def test_with_no_good_annotation_to_go_back_to_the_readable_parts_of_a_bad_one_apply():
    text = "traffic: {algoritm: Auto, split: {label: revision, weights: {v1: 1}}}\nlimits: {maxQueueSize: 3}\nqueue: 3"
    assert Annotation().apply(pool(), text) == pool(traffic={"split": SPLIT}, limits={"maxQueueSize": 3})
