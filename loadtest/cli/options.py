"""What the load-testing commands share on the command line."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter, validators

from epp.common.errors import ConfigError
from epp.config.documents import read_document, read_file
from loadtest.engine.model import PROFILES, Profile
from loadtest.workloads.synthetic import Source, Workload
from loadtest.workloads.traces import open_source

DEFAULT_ENGINE = "8b-h100"
_open_once = cache(open_source)


def _above_zero(_kind: Any, given: Any) -> None:
    if not all(number is None or 0 < number < math.inf for number in (given if type(given) is tuple else [given])):
        raise ValueError("Must be a number above zero.")


ABOVE_ZERO = Parameter(validator=_above_zero)
FROM_ZERO = Parameter(validator=validators.Number(gte=0))
SEVERAL = Parameter(consume_multiple=True)


@Parameter(name="*", group="Traffic")
@dataclass(frozen=True, kw_only=True)
class Traffic:
    workload: str = "agents"
    """agents, chat, shared-prefix, hot-prefix, unique, bursts, or the path of a trace or a capture."""
    load: Annotated[tuple[float, ...], ABOVE_ZERO, SEVERAL] = ()
    """Users, requests a second, or a trace's speed-up. Give several to sweep."""
    seed: Annotated[tuple[int, ...], SEVERAL] = (1,)
    """Give several to average over them."""
    duration: Annotated[float | None, ABOVE_ZERO] = None
    """Seconds after which nothing more is sent."""
    warm_up: Annotated[float | None, FROM_ZERO] = None
    """Seconds at the start that are not scored."""
    max_prompt_tokens: Annotated[int | None, ABOVE_ZERO] = None
    """Cut longer prompts, for servers with a small context window."""
    max_output_tokens: Annotated[int | None, ABOVE_ZERO] = None
    """Cut longer replies."""

    @property
    def source(self) -> Source:
        return _open_once(self.workload)

    @property
    def loads(self) -> list[float]:
        return sorted(set(self.load)) or [self.source.default_load]

    def build(self, load: float, seed: int) -> Workload:
        workload = self.source.workload(load, seed, self.duration).limited(scored_from_s=self.warm_up)
        if not workload.scored_from_s < workload.until_s:
            raise ConfigError(f"--warm-up must be shorter than the run's {workload.until_s:g} s.")
        return workload.clipped(self.max_prompt_tokens, self.max_output_tokens)


def read_profile(name_or_path: str) -> Profile:
    if name_or_path in PROFILES:
        return PROFILES[name_or_path]
    path = Path(name_or_path)
    if not path.exists():
        raise ConfigError(f"{path}: no such file or engine. Give a YAML file, or one of: {', '.join(PROFILES)}.")
    return read_document(read_file(path), str(path)).convert(Profile)


def require_extra(module: str, needed_by: str) -> None:
    if find_spec(module) is None:
        raise ConfigError(f"{needed_by} needs {module}. In the checkout, run: pip install '.[loadtest]'")


def run_module(name: str, command: Callable[..., None]) -> None:
    """For `python -m NAME`. As under `epp`, bad input gives one line and no traceback."""
    try:
        App(f"python -m {name}", default_command=command, default_parameter=Parameter(negative_iterable=()))()
    except ConfigError as error:
        sys.exit(f"{name}: {error}")
