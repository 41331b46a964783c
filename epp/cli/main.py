"""The `epp` command. Each subcommand is imported only when it is called."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points, version
from io import TextIOWrapper
from itertools import dropwhile

from epp.common.errors import ConfigError

_COMMANDS = {
    "serve": ("epp.cli.serve:serve", "Run the picker alone, with the Go EPP's flags."),
    "gateway": ("epp.cli.gateway:gateway", "Run the picker and Envoy: one port in front of your model servers."),
    "demo": (None, "Run the gateway over simulated model servers."),
    "check": ("epp.cli.check:check", "Validate a configuration file, and show what it means."),
    "render": ("epp.cli.render:app", "Print a proxy's configuration."),
    "import": ("epp.cli.importing:import_manifest", "Translate an OME or HyperPod manifest."),
    "doctor": ("epp.cli.doctor:doctor", "Examine a cluster for what would stop routing."),
    "keys": ("epp.cli.keys:app", "Make, list and revoke API keys."),
    "status": ("epp.cli.admin.status:status", "Show a running picker's endpoints, queue, rollout and balances."),
    "explain": ("epp.cli.admin.status:explain", "Show why a request went where it did."),
    "usage": ("epp.cli.admin.usage:usage", "Show requests and tokens by tenant, key, model and day."),
    "drain": ("epp.cli.admin.drain:drain", "Take an endpoint out of service, and wait until it is safe to stop."),
    "undrain": ("epp.cli.admin.drain:undrain", "Put a drained endpoint back in service."),
    "rollout": ("epp.cli.admin.rollout:app", "Look at and steer a rollout."),
    "load": (None, "Send a workload to a gateway, with Locust."),
    "simulate": (None, "Compare policies on a virtual clock."),
    "calibrate": (None, "Measure a model server, and write an --engine file for it."),
    "plan": (None, "Find the fewest endpoints that meet an objective."),
    "bench": (None, "Measure the picker's CPU and latency."),
}
# Imports and reading files make many objects and no garbage. A picker sets its own threshold once it has started.
_OBJECTS_BEFORE_COLLECTING = 500_000


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # As on standard error: escape what the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Where it stands in for the Go EPP, it is started with flags and no command, and perhaps with empty arguments.
    given = sys.argv[1:] if argv is None else argv
    arguments = list(dropwhile(lambda argument: not argument, given)) or ["--help"]
    first = arguments[0]
    is_loadtests = first in _COMMANDS and _COMMANDS[first][0] is None  # Those run long, and do make garbage.
    if not is_loadtests:
        gc.set_threshold(_OBJECTS_BEFORE_COLLECTING)
    try:
        if first == "serve" or (first.startswith("-") and first not in ("-h", "--help", "--version")):
            from epp.cli.serve import serve

            serve(arguments[1:] if first == "serve" else arguments)
        else:
            _run_command(arguments)
    except ConfigError as error:
        sys.exit(f"epp: {error}")
    except BrokenPipeError:  # As after `epp usage --csv | head`. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


def _run_command(arguments: list[str]) -> None:
    from cyclopts import App, Parameter

    app = App(
        "epp",
        help="An inference gateway and endpoint picker.",
        version=lambda: version("inference-picker"),
        default_parameter=Parameter(negative_iterable=()),
    )
    added = {entry.name: entry.value for entry in entry_points(group="epp.commands")}
    for order, (name, (target, summary)) in enumerate(_COMMANDS.items()):
        app.command(target or added[name], name=name, help=summary, sort_key=order)
    app(arguments)
