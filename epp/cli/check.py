"""`epp check`: what a configuration file means, without starting anything."""

import json
import logging
import sys
from pathlib import Path
from typing import Any

import yaml

from epp.cli.parameters import Switch
from epp.common.errors import ConfigError
from epp.config.documents import read_file
from epp.config.json_schema import json_schema
from epp.config.loading import map_paths, read_config
from epp.config.model import Config
from epp.dataplane.auth.keys_file import parse_keys
from epp.discovery.endpoints_file import endpoints_file
from epp.discovery.scrape.probe import tls_context
from epp.upstream.credentials import CredentialFiles
from routing.config.schema import to_plain

HIDDEN = "(hidden)"


def check(file: Path | None = None, /, *, pool_name: str | None = None, schema: Switch = False) -> None:
    """Validate a configuration file and the files that it names, and print it with every default filled in.

    Parameters
    ----------
    file
        Our configuration, or an EndpointPickerConfig, which is printed in our format.
    pool_name
        The InferencePool that `epp serve` will be given, where the file names no endpoints.
    schema
        Print the JSON Schema of our format instead.
    """
    if schema:
        print(json.dumps(json_schema(Config), indent=1))
        return
    if not file:
        raise ConfigError("give the file to check, or --schema.")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    config = read_config(file, pool_name)
    map_paths(config, _check_file)
    for pool in config.pools:
        tls_context(pool.metrics)
        CredentialFiles(pool.upstream)
    shown = _shown(to_plain(config))
    print(yaml.dump(shown, Dumper=yaml.CSafeDumper, sort_keys=False, default_flow_style=None, width=100), end="")
    print(f"{file} is valid.", file=sys.stderr)


def _check_file(key: str, path: str) -> str:
    if key == "endpointsFile":
        endpoints_file(path)
    elif key == "apiKeysFile":
        parse_keys(path, read_file(Path(path)))
    elif key.endswith("File"):
        read_file(Path(path))
    return path


def _shown(value: Any, key: str = "") -> Any:
    """Drops absent keys and hides headers' values. All other secrets are in files of their own."""
    if isinstance(value, dict):
        if key == "headers":
            return dict.fromkeys(value, HIDDEN)
        return {name: _shown(item, name) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_shown(item) for item in value]
    return value
