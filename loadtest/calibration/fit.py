"""Finds the profile under which the simulator's server best repeats the measured probes."""

import math
from collections.abc import Iterable, Sequence

from msgspec import structs
from scipy.optimize import least_squares

from loadtest.calibration.experiment import Measurements
from loadtest.calibration.prober import Probe
from loadtest.calibration.replay import Fitted, Latency, predict
from loadtest.engine.model import Profile

# First guesses are the default profile's costs, scaled by the server's speed at decoding or at prefill.
_DECODE_COSTS = ("step_ms", "decode_attention_ns")
_PREFILL_COSTS = ("memory_bound_token_us", "compute_bound_token_us", "prefill_attention_ns")
_API_SERVER_COSTS = ("api_request_ms", "api_token_us")  # These depend on the CPU, and are not scaled.
# Powers of two, and the quarters between them.
_STEP_TOKENS = [2**power * quarters // 4 for power in range(8, 16) for quarters in range(4, 8)]
_ROUND_TRIP_GUESS_S = 0.003
# A request's usual errors, as shares. Time per token is a mean over many steps, so it is the more precise.
_USUAL_ERRORS = Latency(ttft_s=0.05, token_s=0.01)
_LEAST_S = 1e-6


def fit(measured: Measurements, kv_cache_tokens: int) -> Fitted:
    """A wrong size of step can hide behind wrong costs, so the costs are first fitted for each of several sizes."""
    guess = _first_guess(measured, kv_cache_tokens)
    starts = _with_step_tokens(Fitted(guess, _ROUND_TRIP_GUESS_S), _STEP_TOKENS[::4])
    fitted = _best([_fit_costs(start, guess, measured.fitted) for start in starts], measured.fitted)
    for _ in range(2):
        fitted = _best(_with_step_tokens(fitted, _STEP_TOKENS), measured.fitted)
        fitted = _fit_costs(fitted, guess, measured.fitted)
    return fitted


def _first_guess(measured: Measurements, kv_cache_tokens: int) -> Profile:
    usual = Profile()
    decode_scale = measured.token_s / usual.dense_s(1)
    prefill_scale = measured.longest_prefill_s / usual.cold_prefill_s(measured.longest_prompt_tokens)
    costs = {name: getattr(usual, name) * decode_scale for name in _DECODE_COSTS}
    costs |= {name: getattr(usual, name) * prefill_scale for name in _PREFILL_COSTS}
    return structs.replace(usual, **costs, kv_cache_tokens=kv_cache_tokens, max_running=measured.max_running)


def _fit_costs(start: Fitted, guess: Profile, probes: Sequence[Probe]) -> Fitted:
    names = [*_DECODE_COSTS, *_PREFILL_COSTS, *_API_SERVER_COSTS]
    units = [*(getattr(guess, name) for name in names), _ROUND_TRIP_GUESS_S]
    starts = [*(getattr(start.profile, name) for name in names), start.round_trip_s]

    # Each unknown is 1 plus a cost's multiple of its guess. The solver's steps are relative, and would vanish at 0.
    def fitted_at(unknowns: Iterable[float]) -> Fitted:
        *costs, round_trip_s = (float(unknown - 1) * unit for unknown, unit in zip(unknowns, units, strict=True))
        return Fitted(structs.replace(start.profile, **dict(zip(names, costs, strict=True))), round_trip_s)

    solved = least_squares(
        lambda unknowns: _errors(fitted_at(unknowns), probes),
        [1 + value / unit for value, unit in zip(starts, units, strict=True)],
        bounds=(1, math.inf),
        diff_step=0.01,
        ftol=1e-4,
        xtol=1e-4,
        max_nfev=30,
    )
    return fitted_at(solved.x)


def _with_step_tokens(start: Fitted, sizes: Sequence[int]) -> list[Fitted]:
    possible = [size for size in sizes if size >= start.profile.max_running]
    return [start._replace(profile=structs.replace(start.profile, step_tokens=size)) for size in possible]


def _best(candidates: Sequence[Fitted], probes: Sequence[Probe]) -> Fitted:
    """The first of those that fit equally well, as all steps do that no probe filled."""
    return min(candidates, key=lambda candidate: round(math.hypot(*_errors(candidate, probes)), 6))


def _errors(fitted: Fitted, probes: Sequence[Probe]) -> list[float]:
    """Log ratios, in usual errors. Each probe has the same weight, however many requests it has.

    An unusual error counts in proportion and not squared, so that one late reply does not move the fit.
    """
    errors = []
    for probe in probes:
        for (_, record), predicted in zip(probe, predict(fitted, probe), strict=True):
            for predicted_s, measured_s, usual in zip(predicted, Latency.of(record), _USUAL_ERRORS, strict=True):
                error = math.log(max(predicted_s, _LEAST_S) / max(measured_s, _LEAST_S)) / usual
                errors.append(error / math.sqrt((1 + abs(error)) * len(probe)))
    return errors
