"""What `--engine` names: a built-in profile, or a file."""

from pathlib import Path

from epp.common.errors import ConfigError
from epp.config.documents import read_document, read_file
from loadtest.engine.model import PROFILES, Profile

DEFAULT_ENGINE = "8b-h100"


def read_profile(name_or_path: str) -> Profile:
    if name_or_path in PROFILES:
        return PROFILES[name_or_path]
    path = Path(name_or_path)
    if not path.exists():
        raise ConfigError(f"{path}: no such file or engine. Give a YAML file, or one of: {', '.join(PROFILES)}.")
    return read_document(read_file(path), str(path)).convert(Profile)
