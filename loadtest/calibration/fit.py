"""Finds the profile under which the simulator's server best repeats the measured probes."""

import math
from collections.abc import Iterable, Sequence

from msgspec import structs
from scipy.optimize import least_squares

from loadtest.calibration.experiment import Measurements
from loadtest.calibration.prober import Probe
from loadtest.calibration.replay import Latency, predict
from loadtest.engine.model import Profile

# First guesses are the default profile's costs, scaled by the server's speed at decoding or at prefill.
_DECODE_COSTS = ("step_ms", "decode_attention_ns")
_PREFILL_COSTS = ("memory_bound_token_us", "compute_bound_token_us", "prefill_attention_ns")
_API_SERVER_COSTS = ("api_request_ms", "api_token_us")  # These depend on the CPU, and are not scaled.
# Powers of two, and the quarters between them.
_STEP_TOKENS = [2**power * quarters // 4 for power in range(8, 16) for quarters in range(4, 8)]
# Errors past this share count in proportion and not squared, so that one late reply does not move the fit.
_USUAL_ERROR = 0.03
_LEAST_S = 1e-6


def fit(measured: Measurements, kv_cache_tokens: int) -> Profile:
    """The costs and the step's size depend on each other, so each is fitted twice, in turn."""
    guess = _first_guess(measured, kv_cache_tokens)
    profile = guess
    for _ in range(2):
        profile = _fit_costs(profile, guess, measured.fitted)
        profile = _fit_step_tokens(profile, measured.fitted)
    return _fit_costs(profile, guess, measured.fitted)


def _first_guess(measured: Measurements, kv_cache_tokens: int) -> Profile:
    usual = Profile()
    decode_scale = measured.token_s / usual.dense_s(1)
    prefill_scale = measured.longest_prefill_s / usual.cold_prefill_s(measured.longest_prompt_tokens)
    costs = {name: getattr(usual, name) * decode_scale for name in _DECODE_COSTS}
    costs |= {name: getattr(usual, name) * prefill_scale for name in _PREFILL_COSTS}
    return structs.replace(usual, **costs, kv_cache_tokens=kv_cache_tokens, max_running=measured.max_running)


def _fit_costs(start: Profile, guess: Profile, probes: Sequence[Probe]) -> Profile:
    # Each unknown is 1 plus a cost's multiple of its guess. The solver's steps are relative, and would vanish at 0.
    units = {name: getattr(guess, name) for name in (*_DECODE_COSTS, *_PREFILL_COSTS, *_API_SERVER_COSTS)}

    def profile_at(unknowns: Iterable[float]) -> Profile:
        costs = {name: float(unknown - 1) * units[name] for name, unknown in zip(units, unknowns, strict=True)}
        return structs.replace(start, **costs)

    solved = least_squares(
        lambda unknowns: _errors(profile_at(unknowns), probes),
        [1 + getattr(start, name) / unit for name, unit in units.items()],
        bounds=(1, math.inf),
        diff_step=0.01,
        ftol=1e-4,
        xtol=1e-4,
        max_nfev=30,
    )
    return profile_at(solved.x)


def _fit_step_tokens(profile: Profile, probes: Sequence[Probe]) -> Profile:
    """Of sizes that fit equally well, as all do that no probe filled, the smallest."""
    candidates = [structs.replace(profile, step_tokens=size) for size in _STEP_TOKENS if size >= profile.max_running]
    return min(candidates, key=lambda candidate: round(math.hypot(*_errors(candidate, probes)), 6))


def _errors(profile: Profile, probes: Sequence[Probe]) -> list[float]:
    """Log ratios, softened. Each probe has the same weight, however many requests it has."""
    errors = []
    for probe in probes:
        for (_, record), predicted in zip(probe, predict(profile, probe), strict=True):
            for predicted_s, measured_s in zip(predicted, Latency.of(record), strict=True):
                error = math.log(max(predicted_s, _LEAST_S) / max(measured_s, _LEAST_S))
                errors.append(error / math.sqrt((_USUAL_ERROR + abs(error)) * len(probe)))
    return errors
