"""`epp calibrate`: measures a real model server, and writes the `--engine` file that describes it."""

import os
import re
from functools import partial
from pathlib import Path
from random import Random
from typing import Annotated

from cyclopts import Parameter, validators
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from epp.common.errors import ConfigError
from epp.common.logs import printable
from loadtest.arguments import ABOVE_ZERO, require_extra
from loadtest.calibration.accuracy import GOOD_FIT, accuracy
from loadtest.calibration.description import describe
from loadtest.calibration.experiment import Experiment, Limits, Measurements
from loadtest.calibration.prober import Prober, in_real_time
from loadtest.calibration.replay import Fitted
from loadtest.load.plan import API_KEY_VARIABLE, Plan
from loadtest.load.target import check_target
from loadtest.report.output import check_writable, write_file
from routing.config.schema import to_plain

LEAST_TOKENS = 100_000
_KEY_PIECE = 6  # Characters. Servers quote a key that they refuse, whole or in part.


def calibrate(
    url: str,
    /,
    *,
    output: Path,
    model: str = "",
    max_tokens: Annotated[int, Parameter(validator=validators.Number(gte=LEAST_TOKENS))] = 2_000_000,
    max_prompt_tokens: Annotated[int, ABOVE_ZERO] = 65_536,
    max_concurrency: Annotated[int, ABOVE_ZERO] = 320,
    probe_seconds: Annotated[float, ABOVE_ZERO] = 3,
    kv_cache_tokens: Annotated[int | None, ABOVE_ZERO] = None,
) -> None:
    """Measure a model server, and write an --engine file for it.

    Parameters
    ----------
    url
        One idle OpenAI-compatible server, not a gateway. An API key is taken from EPP_API_KEY.
    output
        The YAML file to write.
    model
        Default: the first that the server lists.
    max_tokens
        The most tokens, of prompts and replies together, that the server is asked for.
    max_prompt_tokens
        The longest prompt to try.
    max_concurrency
        The most requests in one burst.
    probe_seconds
        Prompts grow until one takes about this long. The whole run scales with it.
    kv_cache_tokens
        The size of the KV cache, for a server that does not report it.
    """
    require_extra("scipy", "`epp calibrate`")
    from loadtest.calibration.fit import fit
    from loadtest.load.chat_client import ChatClient

    check_target(url)
    check_writable(output)
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip() or None
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    try:
        # New words each time, so that no prompt is left in the cache from an earlier run.
        salt = Random().getrandbits(63)
        # A server may close a kept connection just as it is reused, and one failed request would end the run.
        client = ChatClient(url, Plan(model=model), salt, api_key, keep_alive=False)
        server = describe(url, api_key)
        cache_tokens = kv_cache_tokens or server.kv_cache_tokens
        if not cache_tokens:
            raise ConfigError(
                f"{url} does not report the size of its KV cache. Give --kv-cache-tokens, "
                "or for SGLang start it with --enable-metrics."
            )
        if server.open_requests:
            console.print(f"warning: the server has {server.open_requests} requests open, and will seem slower.")
        console.print(f"Asking for at most {max_tokens:,} tokens, of prompts and replies together.")
        prober = Prober(partial(in_real_time, client.send), max_tokens)
        experiment = Experiment(
            prober, Limits(cache_tokens, max_prompt_tokens, max_concurrency, probe_seconds), Random()
        )
        with Progress(TextColumn("{task.description:32}"), BarColumn(), TimeElapsedColumn(), console=console) as bar:
            task = bar.add_task("", total=len(experiment.stages) + 1)
            for name, stage in experiment.stages.items():
                bar.update(task, description=name)
                if not console.is_terminal:  # There the bar is drawn only at the end.
                    console.print(name)
                stage()
                bar.advance(task)
            bar.update(task, description="Fitting")
            fitted = fit(experiment.measured, cache_tokens)
            bar.update(task, description="Done", advance=1)
    except ConfigError as error:
        raise ConfigError(printable(_without_key(str(error), api_key))) from None
    findings = _findings(fitted, experiment.measured, "as given" if kv_cache_tokens else server.origin)
    lines = [f"# {line}" for line in ["Written by `epp calibrate`.", *findings]]
    for key, value in to_plain(fitted.profile).items():
        lines.append(f"{key}: {value:.4g}" if type(value) is float else f"{key}: {value}")
    write_file(output, "\n".join([*lines, ""]).encode())
    print(f"Sent {prober.requests:,} requests, of {prober.spent_tokens:,} tokens.", *findings, sep="\n")
    print(f"Wrote {output}. Give it to `epp plan` or `epp simulate` as --engine.")


def _findings(fitted: Fitted, measured: Measurements, cache_origin: str) -> list[str]:
    profile = fitted.profile
    figures = accuracy(fitted, measured.held_out)
    bound = "" if measured.found_max_running else "at least "
    lines = [
        f"KV cache: {profile.kv_cache_tokens:,} tokens, {cache_origin}.",
        f"Runs {bound}{profile.max_running:,} requests at once, and about {profile.step_tokens:,} tokens a step.",
        f"The longest prompt had {measured.longest_prompt_tokens:,} tokens. Longer ones are extrapolated.",
        f"The network and this client add {fitted.round_trip_s * 1e3:.1f} ms, which the engine file leaves out.",
        f"On {len(measured.held_out)} requests that were not fitted to:",
        *(f"  {figure}" for figure in figures),
    ]
    if not all(figure.is_good for figure in figures):
        lines.append(
            f"warning: the fit is off by more than {GOOD_FIT:.0%}. The server or this machine may be busy, "
            "its prefix cache may be off, or it may not schedule as vLLM does."
        )
    return lines


def _without_key(message: str, api_key: str | None) -> str:
    if not api_key:
        return message
    pieces = [api_key[at : at + _KEY_PIECE] for at in range(max(1, len(api_key) - _KEY_PIECE + 1))]
    return re.sub(r"\S+", lambda word: "[redacted]" if any(piece in word[0] for piece in pieces) else word[0], message)
