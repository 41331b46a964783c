"""How well a profile predicts requests that it was not fitted to."""

from statistics import fmean, median
from typing import NamedTuple

from loadtest.calibration.prober import Probe
from loadtest.calibration.replay import Fitted, Latency, predict
from loadtest.report.scoring import quantile

GOOD_FIT = 0.1


class Accuracy(NamedTuple):
    """Of one figure. An error is a request's own, as a share of its measured time."""

    figure: str
    measured_mean_s: float
    predicted_mean_s: float
    median_error: float
    p90_error: float

    @property
    def is_good(self) -> bool:
        return max(self.median_error, abs(self.predicted_mean_s / self.measured_mean_s - 1)) <= GOOD_FIT

    def __str__(self) -> str:
        return (
            f"{self.figure}: mean {self.measured_mean_s * 1e3:.1f} ms measured, {self.predicted_mean_s * 1e3:.1f} ms "
            f"predicted. Error of a request: median {self.median_error:.1%}, p90 {self.p90_error:.1%}."
        )


def accuracy(fitted: Fitted, probe: Probe) -> list[Accuracy]:
    measured = [Latency.of(record) for _, record in probe]
    predicted = predict(fitted, probe)
    return [
        _compare("Time to first token", [one.ttft_s for one in measured], [one.ttft_s for one in predicted]),
        _compare("Time per token", [one.token_s for one in measured], [one.token_s for one in predicted]),
    ]


def _compare(figure: str, measured: list[float], predicted: list[float]) -> Accuracy:
    errors = sorted(abs(guess / real - 1) for real, guess in zip(measured, predicted, strict=True))
    return Accuracy(figure, fmean(measured), fmean(predicted), median(errors), quantile(errors, 0.9) or 0)
