"""How far each candidate is predicted to stay within a request's latency objectives."""

from typing import NamedTuple

from routing.config.scored import Prediction
from routing.model.request import Ticket
from routing.model.views import EndpointView
from routing.policies.signals import Signals


class Headroom(NamedTuple):
    """The objective less the prediction. A request with no objective at all is taken to want no delay."""

    ttft_s: float
    tpot_s: float

    @property
    def is_met(self) -> bool:
        return self.ttft_s >= 0 and self.tpot_s >= 0


def has_objective(ticket: Ticket, prediction: Prediction) -> bool:
    return bool(ticket.ttft_objective_s or (prediction.streaming and ticket.tpot_objective_s))


def first_byte_s(signals: Signals, prediction: Prediction) -> list[float]:
    reply_tokens = 0 if prediction.streaming else signals.reply_tokens
    paces = zip(signals.forecasts, signals.tpot_s, strict=True)
    return [forecast.ttft_s + reply_tokens * tpot_s for forecast, tpot_s in paces]


def headrooms(signals: Signals, prediction: Prediction) -> list[Headroom]:
    ticket = signals.ticket
    is_bound = has_objective(ticket, prediction)

    def room_s(objective_s: float | None, predicted_s: float) -> float:
        if objective_s:
            return objective_s - predicted_s
        return 0 if is_bound else -predicted_s

    def tpot_room_s(endpoint: EndpointView, predicted_s: float) -> float:
        if not prediction.streaming:
            return 0
        objective_s = ticket.tpot_objective_s
        strictest_s = objective_s and prediction.tpot_factor * _strictest_tpot_s(endpoint, objective_s)
        return room_s(strictest_s, predicted_s)

    predicted = zip(signals.endpoints, first_byte_s(signals, prediction), signals.tpot_s, strict=True)
    return [
        Headroom(room_s(ticket.ttft_objective_s, ttft_s), tpot_room_s(endpoint, tpot_s))
        for endpoint, ttft_s, tpot_s in predicted
    ]


def _strictest_tpot_s(endpoint: EndpointView, own_s: float) -> float:
    """Requests on one engine share their steps, so a new one must keep the objectives of those already there."""
    return min([own_s, *filter(None, (attempt.ticket.tpot_objective_s for attempt in endpoint.attempts))])
