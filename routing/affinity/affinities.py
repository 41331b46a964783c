"""All that one pool remembers of its callers, and the tickets that follow from it."""

from random import Random

from msgspec.structs import replace

from routing.affinity.callers import KeyReader, StickyDraw
from routing.affinity.rewrites import Rewrites
from routing.affinity.stored_responses import StoredResponse, StoredResponses
from routing.config.pool import PoolSettings
from routing.model.observers import AttemptObserver
from routing.model.request import Request, Ticket
from routing.model.views import AttemptView


class Affinities(AttemptObserver):
    def __init__(self, rng: Random, responses: StoredResponses) -> None:
        self.sides = StickyDraw("split:", rng)
        self.responses = responses
        self._targets = StickyDraw("rewrite:", rng)
        self._rng = rng

    def ticket_for(self, request: Request, arrived_at_s: float, settings: PoolSettings, rewrites: Rewrites) -> Ticket:
        traffic = settings.traffic
        objective = settings.objective(request.objective)
        hash_key = None
        caller_key = request.session
        new_cookies: tuple[str, ...] = ()
        if traffic.consistent_hash or traffic.split:
            keys = KeyReader(request, self._rng)
            hash_key = keys.read(traffic.consistent_hash)
            caller_key = keys.read(traffic.split.key if traffic.split else None) or hash_key or caller_key
            new_cookies = tuple(keys.new_cookies.values())
        model, rewrite_name = self._target(request, caller_key, rewrites)
        return Ticket(
            request=request,
            arrived_at_s=arrived_at_s,
            pool=settings.name,
            model=model,
            priority=objective.priority if request.priority is None else request.priority,
            ttft_objective_s=request.ttft_objective_s or objective.ttft,
            tpot_objective_s=request.tpot_objective_s or objective.tpot,
            blocks=request.prompt.blocks_for(model),
            rewrite_name=rewrite_name,
            hash_key=hash_key,
            caller_key=caller_key,
            new_cookies=new_cookies,
        )

    def rewritten(self, ticket: Ticket, rewrites: Rewrites) -> Ticket:
        """A waiting ticket under new rules. It keeps its target if its rule is gone, or an alias would name nothing."""
        if not rewrites.rule_for(ticket.request.model):
            return ticket
        model, rewrite_name = self._target(ticket.request, ticket.caller_key, rewrites)
        return replace(ticket, model=model, rewrite_name=rewrite_name, blocks=ticket.request.prompt.blocks_for(model))

    def remember_draws(self, ticket: Ticket, side: str | None) -> None:
        if side is not None:
            self.sides.remember(ticket.caller_key, ticket.request.prompt, side)
        if ticket.rewrite_name is not None:
            self._targets.remember(ticket.caller_key, ticket.request.prompt, ticket.model)

    def booked(self, attempt: AttemptView) -> None:
        self.remember_draws(attempt.ticket, attempt.side)

    def issued(self, attempt: AttemptView, response_id: str) -> None:
        self.responses.remember(response_id, StoredResponse.issued_by(attempt))

    def _target(self, request: Request, caller_key: str | None, rewrites: Rewrites) -> tuple[str, str | None]:
        """The model to ask for, and the name of the rule that chose it. Any rule comes before the header."""
        if not (rule := rewrites.rule_for(request.model)):
            return request.model and (request.model_override or request.model), None
        # A chain of stored responses keeps its target, unless the client now asks for another model.
        stored = self.responses.find(request.previous_response_id)
        if stored and stored.model in rule.weights:
            return stored.model, rule.name
        return self._targets.choose(caller_key, request.prompt, rule.weights) or request.model, rule.name
