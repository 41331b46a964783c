"""Judges a pool's endpoints by their answers, their progress and their own reports, and against each other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from routing.bounded_dict import BoundedDict
from routing.health.backlogs import Backlogs
from routing.health.failed_prompts import REMEMBERED_PROMPTS, FailedPrompts
from routing.health.missing_models import MissingModels
from routing.health.outliers import Outliers
from routing.health.resending import Offer, ResendBudget, most_that_may_crash
from routing.health.stalls import SHORTEST_STALL_S, Stalls, shows_progress
from routing.kv_cache.cache_model import CacheModel
from routing.model.endpoint import Attempt, Endpoint
from routing.model.health import FAILURES_TO_EJECT, Verdict, verdict_of_status
from routing.model.load import Load
from routing.model.request import Ticket
from routing.model.views import EndpointView

# Beside peers that fail no more than this, three errors in a row eject an endpoint, or six aborted replies.
USUAL_ERROR_RATE = 0.02
USUAL_ABORT_RATE = 0.1
FULL_KV_CACHE = 0.9
REVIEW_EVERY_S = 0.25
RETRY_WINDOW_S = 60.0
QUARANTINE_S = 300.0  # About as long as an engine takes to restart.


class Failure(NamedTuple):
    endpoint: Endpoint
    status: int | None  # None: it gave no answer.


class Serving(Protocol):
    @property
    def in_service(self) -> Sequence[Endpoint]: ...

    @property
    def addresses_in_service(self) -> int: ...


class PoolHealth:
    def __init__(self, clock: Callable[[], float], cache: CacheModel, serving: Serving) -> None:
        self.troubled: set[Endpoint] = set()  # Those whose health needs a look; usually none.
        self.missing_models = MissingModels()
        self.to_avoid = FailedPrompts(RETRY_WINDOW_S)  # Where it got an error, or its client gave up waiting.
        self.quarantined = FailedPrompts(QUARANTINE_S)  # Where servers went down, one after another, as they got it.
        self.resend_budget = ResendBudget()
        self.stalls = Stalls(cache)
        self.backlogs = Backlogs(cache, self.stalls)
        self._clock = clock
        self._cache = cache
        self._serving = serving
        self._errors = Outliers(USUAL_ERROR_RATE)
        self._aborts = Outliers(USUAL_ABORT_RATE)
        self._aborted_turns: BoundedDict[int, None] = BoundedDict(REMEMBERED_PROMPTS)
        self._failed_at_home: dict[Endpoint, set[str]] = {}  # The tenants of those requests.
        self._next_review_s = float("-inf")
        self._awaits_comparison = False  # An endpoint is silent, and the next answer may show it to have stalled.

    def remove(self, endpoint: Endpoint) -> None:
        self.troubled.discard(endpoint)
        self._failed_at_home.pop(endpoint, None)
        for judge in self.stalls, self.backlogs, self._errors, self._aborts:
            judge.remove(endpoint)

    def admits(self, endpoint: Endpoint, ticket: Ticket, now_s: float) -> bool:
        """Whether it may be the first choice, perhaps as a probe.

        An outlier's failures may be the requests' fault. Sending a new prompt elsewhere costs nothing, but moving a
        conversation costs its cache. So the outlier keeps those whose home it is, until such a request has failed too.
        """
        health = endpoint.health
        if not health.ejected or health.accepts(now_s):
            return True
        tenants = self._failed_at_home.get(endpoint, ())
        has_failed_them = ticket.request.tenant in tenants or len(tenants) >= FAILURES_TO_EJECT
        return not health.is_down and not has_failed_them and self.is_home(endpoint, ticket)

    def is_home(self, endpoint: Endpoint, ticket: Ticket) -> bool:
        return self._holds_most(endpoint, ticket, self._cache.held_bytes(endpoint, ticket.blocks))

    def resend_rules(self, attempt: Attempt, endpoints: Sequence[EndpointView]) -> Offer:
        request = attempt.ticket.request
        now_s = self._clock()
        if not self.resend_budget.allows(request, now_s):
            return Offer(endpoints)
        may_repeat = not (request.may_store or self.quarantined.addresses(attempt.ticket, now_s))
        # When every fallback is in trouble too, the fleet is overloaded or down, and more tries would add to that.
        fallbacks_work = len(endpoints) > 1
        if self.troubled:
            unfit = {e for e in self.troubled if e.health.ejected or e.health.is_busy(now_s)}
            fallbacks_work = not unfit.issuperset(endpoints[1:])
        if not fallbacks_work:
            return Offer(endpoints, after_harmless_reset=may_repeat and self._serving.addresses_in_service > 1)
        statuses = self.resend_budget.statuses(request, now_s)
        if not may_repeat:
            return Offer(endpoints, statuses)
        if attempt.endpoint.health.stalled and request.streamed:  # A probe goes on if not even its headers come.
            return Offer(endpoints[:2], statuses, True, self.stalls.first_token_due_s(attempt))
        reach = self.reach_from(attempt.endpoint)
        if attempt.endpoint.health.has_just_failed:  # It failed without this request, so it is no loss to the pool.
            reach = max(reach, 2)
        if reach > 1:
            return Offer(endpoints[:reach], statuses, after_reset=True)
        return Offer(endpoints, statuses, after_harmless_reset=True)

    def reach_from(self, first: EndpointView) -> int:
        """How many servers a request may be sent to, this one included, if it may be why each goes down."""
        working = self._serving.addresses_in_service  # A rank that crashes takes its whole server down.
        if self.troubled:
            down = {e.address for e in self.troubled if all(rank.health.is_down for rank in (e, *e.siblings))}
            working -= len(down - {first.address})
        return most_that_may_crash(working)

    def may_have_hung(self, endpoint: Endpoint) -> bool:
        self.review()
        return self.backlogs.stands_still(endpoint, self._clock())

    def is_better_off_elsewhere(self, attempt: Attempt) -> bool:
        """Whether its endpoint has evidently hung, while another has not."""
        endpoint = attempt.endpoint
        now_s = self._clock()
        # If it refused this request, the proxy has gone on, and another endpoint is at work on it.
        if endpoint.health.may_have_refused(attempt.booked_at_s):
            return False
        return self.backlogs.is_stuck(attempt, now_s) and any(
            not peer.attempts or self.stalls.progress_at(peer) > attempt.booked_at_s
            for peer in self._serving.in_service
            if peer.address != endpoint.address and not peer.health.is_down and peer not in self.backlogs.full
        )

    def answered(self, attempt: Attempt, verdict: Verdict) -> None:
        endpoint = attempt.endpoint
        ticket = attempt.ticket
        now_s = self._clock()
        if verdict is Verdict.NOT_FOUND:
            self.missing_models.not_found(ticket, endpoint.address, now_s)
        elif verdict is Verdict.NO_SUCH_RANK:
            endpoint.health.no_such_rank = True
            self._update(endpoint, now_s)
        elif verdict is Verdict.SERVED:
            if not ticket.request.bodyless:  # A server whose engine is dead may still list its models.
                self._served(attempt, now_s)
        elif verdict in (Verdict.ABORTED, Verdict.UNANSWERED):
            self._note_if_abandoned(attempt, now_s)
            # A request that is dropped sooner than a healthy engine may pause says nothing of the engine.
            if verdict is Verdict.ABORTED or now_s - attempt.booked_at_s >= SHORTEST_STALL_S:
                self._aborted(attempt)
        else:
            if verdict is Verdict.ERROR:
                self._note_if_at_home(attempt)
                self.to_avoid.note(ticket, [endpoint.address], now_s)
            self.judge(endpoint, verdict)

    def resent(self, ticket: Ticket, failures: Sequence[Failure], last: Failure | None, last_reset: bool) -> None:
        """The proxy went on after each of `failures`. `last` is there if the final attempt failed too."""
        now_s = self._clock()
        if last and last.status and not verdict_of_status(last.status):
            last = None  # A 400, say, is a working server's answer.
        for endpoint, status in failures:
            is_busy = status is not None and verdict_of_status(status) is Verdict.BUSY
            self.judge(endpoint, Verdict.BUSY if is_busy else Verdict.ERROR if last else Verdict.FAILED)
        if last:
            everywhere = [*failures, last]
            self.resend_budget.failed_everywhere(ticket.request, [failure.status for failure in everywhere], now_s)
            # They may all have gone down. Until a scrape can tell, the next request must not get the same ones.
            for endpoint in (failure.endpoint for failure in everywhere if failure.status is None):
                for rank in endpoint, *endpoint.siblings:
                    rank.health.pause(now_s)
                    self._update(rank, now_s)
            if last_reset and failures and failures[-1].status is None:
                self.quarantined.note(ticket, [failure.endpoint.address for failure in everywhere], now_s)

    def judge(self, endpoint: Endpoint, verdict: Verdict) -> None:
        now_s = self._clock()
        health = endpoint.health
        if verdict is Verdict.SERVED:
            health.served(now_s)
            self._succeeded(endpoint, now_s)
        elif verdict is Verdict.BUSY:
            health.busy(now_s)
        elif verdict is Verdict.FAILED:
            health.failed(now_s)
        elif verdict is Verdict.ERROR:
            self._errors.failed(endpoint)
        elif verdict is Verdict.ABORTED:
            self._aborts.failed(endpoint)
        if verdict is not Verdict.SERVED or endpoint in self.troubled:
            self._update(endpoint, now_s)
        for sibling in endpoint.siblings:  # Whether a port answers at all is the same for all its ranks.
            if verdict is Verdict.FAILED:
                sibling.health.failed(now_s)
                self._update(sibling, now_s)
            elif verdict is Verdict.SERVED and sibling.health.port_answered():
                self._update(sibling, now_s)

    def first_token(self, attempt: Attempt) -> None:
        """Or a whole reply that had none."""
        now_s = self._clock()
        self.stalls.answered(attempt, now_s)
        self._progressed(attempt.endpoint, now_s)
        self.backlogs.answered(attempt, now_s)
        if self._awaits_comparison:
            self._next_review_s = now_s

    def scraped(self, endpoint: Endpoint, load: Load, earlier: Load | None, gap_s: float) -> None:
        """`gap_s` is the time since the `earlier` scrape."""
        now_s = self._clock()
        health = endpoint.health
        has_restarted = bool(earlier and load.follows_restart(earlier))
        if load.asleep or has_restarted:
            self._cache.forget(endpoint)
        for rank in (endpoint, *endpoint.siblings) if has_restarted else ():  # An unused rank has no counter to fall.
            rank.health.no_such_rank = False
            self._update(rank, now_s)
        made_progress = earlier is not None and shows_progress(load, earlier)
        self.backlogs.scraped(endpoint, load, made_progress, gap_s)
        if made_progress:
            self._progressed(endpoint, now_s)
            # On some routes an engine ignores the rank that it is told, so this work may be booked on a sibling.
            for sibling in endpoint.siblings if endpoint.foreign_requests else ():
                self.stalls.progressed(sibling, now_s)
                self.backlogs.remove(sibling)
        is_idle = not (load.running_requests or endpoint.attempts)
        is_full = (load.kv_cache_used_fraction or 0) >= FULL_KV_CACHE
        health.kv_cache_stuck = is_full and (is_idle or health.kv_cache_stuck)
        health.asleep = load.asleep
        health.reachable = True
        self._update(endpoint, now_s)
        self.review()

    def reached(self, endpoint: Endpoint, reachable: bool) -> None:
        """Whether its own port takes connections, with no report. A process that has stopped has lost its cache."""
        now_s = self._clock()
        health = endpoint.health
        health.reachable = reachable
        if not reachable:
            self._cache.forget(endpoint)
        if not endpoint.fresh_load(now_s):
            health.asleep = health.kv_cache_stuck = False
        self._update(endpoint, now_s)

    def review(self) -> None:
        """Looks for stalls, if that is due. Silence is no event, so call this before each placement."""
        now_s = self._clock()
        if now_s < self._next_review_s:
            return
        self._next_review_s = now_s + REVIEW_EVERY_S
        self._awaits_comparison = False
        self.backlogs.forget_pace()
        for endpoint in self._serving.in_service:
            is_overdue = not endpoint.health.stalled and self.stalls.is_overdue(endpoint, now_s)
            if is_overdue:
                endpoint.health.stall(now_s)
                self._update(endpoint, now_s)
            elif is_overdue is None:
                self._awaits_comparison = True

    def _served(self, attempt: Attempt, now_s: float) -> None:
        ticket = attempt.ticket
        if attempt.first_token_at_s is None:
            self.first_token(attempt)
        else:
            self._progressed(attempt.endpoint, now_s)
        self.judge(attempt.endpoint, Verdict.SERVED)
        self.missing_models.served(ticket, attempt.endpoint.address)
        self.resend_budget.served(ticket.request, now_s)
        self.to_avoid.clear(ticket)
        self.quarantined.clear(ticket)

    def _note_if_abandoned(self, attempt: Attempt, now_s: float) -> None:
        if attempt.first_token_at_s is None and attempt.ticket.request.prompt.size_bytes:
            self.stalls.abandoned(attempt, now_s)
            self.backlogs.abandoned(attempt)
            self.to_avoid.note(attempt.ticket, [attempt.endpoint.address], now_s)
            self._next_review_s = min(self._next_review_s, now_s)

    def _aborted(self, attempt: Attempt) -> None:
        prompt = attempt.ticket.request.prompt
        # A conversation that goes on from an aborted reply has a client that leaves once it has read enough.
        if prompt.previous_turn_key not in self._aborted_turns:
            self._note_if_at_home(attempt)
            self.judge(attempt.endpoint, Verdict.ABORTED)
        self._aborted_turns.remember(prompt.turn_key, None)

    def _succeeded(self, endpoint: Endpoint, now_s: float) -> None:
        for outliers in self._errors, self._aborts:
            # All endpoints fail some requests and this one serves others, so it is those requests that are at fault.
            if endpoint in outliers and all(peer in outliers for peer in self._serving.in_service):
                outliers.acquit(self._serving.in_service)
                for peer in self._serving.in_service:
                    self._update(peer, now_s)
            outliers.succeeded(endpoint)
        if endpoint in self._failed_at_home and not any(o.has_doubts(endpoint) for o in (self._errors, self._aborts)):
            del self._failed_at_home[endpoint]

    def _progressed(self, endpoint: Endpoint, now_s: float) -> None:
        self.stalls.progressed(endpoint, now_s)
        if endpoint.health.stalled:
            endpoint.health.stalled = False
            self._update(endpoint, now_s)

    def _note_if_at_home(self, attempt: Attempt) -> None:
        if self._holds_most(attempt.endpoint, attempt.ticket, attempt.cached_bytes):
            tenants = self._failed_at_home.setdefault(attempt.endpoint, set())
            if len(tenants) < FAILURES_TO_EJECT:
                tenants.add(attempt.ticket.request.tenant)

    def _holds_most(self, endpoint: Endpoint, ticket: Ticket, held_bytes: int) -> bool:
        peers = (peer for peer in self._serving.in_service if peer is not endpoint)
        return held_bytes > 0 and all(self._cache.held_bytes(peer, ticket.blocks) < held_bytes for peer in peers)

    def _update(self, endpoint: Endpoint, now_s: float) -> None:
        health = endpoint.health
        health.set_outlier(endpoint in self._errors or endpoint in self._aborts, now_s)
        if health.ejected or health.kv_cache_stuck or health.is_busy(now_s):
            self.troubled.add(endpoint)
        else:
            self.troubled.discard(endpoint)
