"""Results that are kept between commands, so that baselines are simulated once while a policy is worked on."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import msgspec

from epp.common.errors import ConfigError
from epp.common.files import replace_file

T = TypeVar("T")


@dataclass(frozen=True)
class Saved:
    folder: Path | None = None  # None: nothing is kept.

    def __post_init__(self) -> None:
        if self.folder:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
            except OSError as cause:
                raise ConfigError(f"{self.folder}: {cause.strerror}.") from None

    def get(self, key: str, kind: type[T], compute: Callable[[], T]) -> T:
        if self.folder is None:
            return compute()
        file = self.folder / f"{quote(key, safe=' ,')}.json"
        if not file.exists():
            replace_file(file, msgspec.json.encode(compute()))
        try:
            return msgspec.json.decode(file.read_bytes(), type=kind)
        except msgspec.DecodeError as cause:
            raise ConfigError(f"{file}: {cause}. Empty the folder.") from None
