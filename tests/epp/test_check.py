import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from epp.cli.check import check
from epp.common.errors import ConfigError
from epp.config.json_schema import json_schema
from epp.config.loading import Given, current, load_config
from epp.config.model import Config
from tests.support import go_configs

PUBLISHED = Path(__file__).parents[2] / "docs/configuration.schema.json"
SCHEMA = json_schema(Config)
WITH_A_SECRET = """
pools:
- name: chat
  endpointsFile: endpoints.yaml
  rollout:
    groups:
    - canary:
        steps: [{traffic: 100}]
        prometheus: {serverAddress: "http://127.0.0.1:1", headers: {Authorization: Basic c2VjcmV0}}
"""


@pytest.fixture
def checked(tmp_path, capsys):
    def checked(text):
        (tmp_path / "epp.yaml").write_text(text)
        check(tmp_path / "epp.yaml")
        return capsys.readouterr().out

    return checked


def test_the_published_schema_is_current():
    fix = "Run: epp check --schema > docs/configuration.schema.json"
    assert json.loads(PUBLISHED.read_text()) == SCHEMA, fix


def test_the_schema_takes_a_good_file_and_refuses_an_unknown_key():
    jsonschema.validate(yaml.safe_load(WITH_A_SECRET), SCHEMA)
    with pytest.raises(jsonschema.ValidationError, match="endpoint"):
        jsonschema.validate({"pools": [{"name": "a", "endpoint": []}]}, SCHEMA)


@pytest.mark.parametrize(
    "config", [go_configs.KSERVE_PREFILL, go_configs.KAITO_FROM_ZERO, go_configs.OPTIMIZED_BASELINE]
)
def test_a_go_file_is_shown_as_a_file_of_ours_that_means_the_same(config, checked, tmp_path):
    shown = checked(json.dumps(config))
    jsonschema.validate(yaml.safe_load(shown), SCHEMA)
    assert load_config(None, text=shown) == current(load_config(tmp_path / "epp.yaml", Given(pool_name="default")))


def test_defaults_are_shown_and_secrets_are_not(checked, tmp_path):
    (tmp_path / "endpoints.yaml").write_text("endpoints: [127.0.0.1:8001]")
    shown = checked(WITH_A_SECRET)
    assert yaml.safe_load(shown)["pools"][0]["traffic"]["algorithm"] == "Auto"
    assert "Authorization" in shown
    assert "c2VjcmV0" not in shown


def test_the_files_that_it_names_are_checked_too(checked, tmp_path):
    with pytest.raises(ConfigError, match=r"endpoints\.yaml: No such file"):
        checked(WITH_A_SECRET)
    (tmp_path / "endpoints.yaml").write_text("endpoints:\n- adress: 127.0.0.1:8001")
    with pytest.raises(ConfigError, match=r"endpoints\.yaml:2: .*Write `address`"):
        checked(WITH_A_SECRET)
    with pytest.raises(ConfigError, match=r"keys\.yaml: No such file"):
        checked("pools: [{name: a, endpoints: []}]\napiKeysFile: keys.yaml")
    with pytest.raises(ConfigError, match=r"endpoints\.yaml"):
        checked("pools: [{name: a, endpoints: [], metrics: {scheme: https, caFile: endpoints.yaml}}]")
