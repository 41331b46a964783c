"""The endpoints that encode a request's media and compute its prompt for the one that answers it."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from routing.config.roles import Encode, Prefill
from routing.config.scored import Scoring
from routing.model.endpoint import Attempt, Endpoint
from routing.model.prompt import MEDIA_BYTES, Prompt
from routing.model.request import Ticket
from routing.model.views import EndpointView
from routing.policies.interface import PoolView
from routing.policies.scored.policy import Scored
from routing.policies.signals import Signals
from routing.scheduling.eligibility import Eligibility
from routing.scheduling.group import SHORTLIST_SIZE, Group
from routing.scheduling.members import Members


class Helpers(NamedTuple):
    """The decoder does itself what has no helper."""

    encoders: Sequence[Endpoint] = ()
    prefiller: Endpoint | None = None
    attempts: Sequence[Attempt] = ()  # One on each. They end at the first token.

    def computing(self, decode: Attempt) -> Attempt:
        """The attempt that computes the prompt."""
        return self.attempts[-1] if self.prefiller else decode


NO_HELPERS = Helpers()


class Stages:
    def __init__(self, pool: PoolView, members: Members, eligibility: Eligibility, policy: Scored) -> None:
        self._pool = pool
        self._traffic = pool.settings.traffic
        self._members = members
        self._eligibility = eligibility
        self._policy = policy

    def helpers_for(self, decode: Attempt) -> Helpers:
        """Ask before `decode` is booked, or its endpoint would seem to hold the prompt."""
        traffic = self._traffic
        if not (traffic.encode or traffic.prefill):
            return NO_HELPERS
        encodes = self._encodes(decode, traffic.encode) if traffic.encode else []
        prefills = self._prefills(decode, traffic.prefill) if traffic.prefill else []
        encoders = [attempt.endpoint for attempt in encodes]
        return Helpers(encoders, prefills[0].endpoint if prefills else None, encodes + prefills)

    def _encodes(self, decode: Attempt, encode: Encode) -> list[Attempt]:
        request = decode.ticket.request
        if not (media := request.prompt.media):
            return []
        # An encoder is sent none of the text, so it must not be taken to have cached any.
        media_only = Prompt([], MEDIA_BYTES * len(media), media=media)
        ticket = replace(decode.ticket, request=replace(request, prompt=media_only), blocks=[])
        return self._attempts(
            decode, ticket, self._members.encoders, encode.scored, min(encode.max_endpoints, len(media))
        )

    def _prefills(self, decode: Attempt, prefill: Prefill) -> list[Attempt]:
        if not decode.ticket.request.body_bytes:
            return []
        alone = Signals(self._pool, decode.ticket, [decode.endpoint])
        [uncached_tokens] = alone.uncached_tokens_with(prefill.scored.offloaded_weight)
        if alone.prompt_tokens < prefill.min_prompt_tokens or uncached_tokens < prefill.min_uncached_tokens:
            return []
        return self._attempts(decode, decode.ticket, self._members.prefillers, prefill.scored, 1)

    def _attempts(self, decode: Attempt, ticket: Ticket, stage: Group, scoring: Scoring, count: int) -> list[Attempt]:
        """On the best `count` endpoints of a stage, but for the decoder itself."""
        pool = self._pool
        usable = self._eligibility.usable(decode.ticket, self._members.fit_for(decode.side, stage))
        is_sampled = len(usable) > SHORTLIST_SIZE and not scoring.needs_every_endpoint
        shortlist: Sequence[EndpointView] = usable
        if is_sampled:
            shortlist = stage.shortlist(usable, pool.cache.best_holders_in_any_tier(ticket.blocks), pool.rng)
        if not usable or not (choice := self._policy.blend(ticket, shortlist, scoring, decode.endpoint)):
            return []
        best = (self._members.by_id[endpoint.id] for endpoint in choice.ranked[:count])
        return [
            Attempt(ticket, endpoint, decode.side, decode.booked_at_s, is_prefill=True)
            for endpoint in best
            if endpoint is not decode.endpoint
        ]
