"""What the load-testing commands share on the command line."""

import math
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from cyclopts import App, Parameter, validators

from epp.common.errors import ConfigError


def _above_zero(_kind: Any, given: Any) -> None:
    numbers = given if type(given) is tuple else [given]
    if not all(number is None or 0 < number < math.inf for number in numbers):
        raise ValueError("Must be a number above zero.")


ABOVE_ZERO = Parameter(validator=_above_zero)
FROM_ZERO = Parameter(validator=validators.Number(gte=0))
SEVERAL = Parameter(consume_multiple=True)


def require_extra(module: str, needed_by: str) -> None:
    if find_spec(module) is None:
        raise ConfigError(f"{needed_by} needs {module}. In the checkout, run: pip install '.[loadtest]'")


def run_module(name: str, command: Callable[..., None]) -> None:
    """For `python -m NAME`. As under `epp`, bad input gives one line and no traceback."""
    try:
        App(f"python -m {name}", default_command=command, default_parameter=Parameter(negative_iterable=()))()
    except ConfigError as error:
        sys.exit(f"{name}: {error}")
