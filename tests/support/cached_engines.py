"""A router in front of the engine model, whose caches are the truth that the router's picture is held against."""

from typing import NamedTuple

from loadtest.engine.model import Engine, Job, Profile
from loadtest.model_server.prompts import block_hashes
from routing.model.outcome import Outcome, Usage
from routing.model.record import RequestRecord
from tests.support.routing import Fleet, address, chat, text

GPU_TOKENS = 40_000
BLOCK_TOKENS = 16
REPLY = text("reply", 400)


class Served(NamedTuple):
    predicted: float  # Shares of the prompt.
    reported: float
    record: RequestRecord

    @property
    def error(self):
        return abs(self.predicted - self.reported)


class CachedEngines:
    """A token is four bytes. Requests run one at a time, and a scrape follows each."""

    def __init__(self, count=1, events=True, echoes_session=True, gives_usage=True, profile=None, **settings):
        self.fleet = Fleet(count, **settings)
        self.events = self.fleet.pool.cache.events
        self.engines = [Engine(profile or Profile(kv_cache_tokens=GPU_TOKENS), BLOCK_TOKENS) for _ in range(count)]
        self.unread = [[] for _ in range(count)]
        self.echoes_session = echoes_session
        self.gives_usage = gives_usage
        self.delivers = True
        for number, engine in enumerate(self.engines):
            engine.cache.publish = self.unread[number].append
            self._scrape(number)
            if events:
                self.events.follow(self.fleet.endpoint(number))

    def ask(self, prompt, previous_turn_bytes=None, on=None, **fields):
        subset = None if on is None else frozenset([address(on)])
        reservation = self.fleet.reservation(chat(prompt, previous_turn_bytes, subset=subset, streamed=True, **fields))
        number = list(self.fleet.pool.endpoints.values()).index(reservation.endpoint)
        session = (reservation.stamp or fields.get("engine_session")) if self.echoes_session else None
        job = self._run(number, prompt, session, reservation.first_token)
        usage = Usage(job.prompt_tokens, job.output_tokens, job.cached_tokens) if self.gives_usage else Usage()
        reservation.release(Outcome(200, complete=True, usage=usage, streamed_events=job.output_tokens))
        self._scrape(number)
        record = reservation.record
        return Served(record.cached_bytes / len(prompt), job.cached_tokens / job.prompt_tokens, record)

    def bypass(self, prompt, on=0):
        self._run(on, prompt, None, lambda: None)
        self._scrape(on)

    def deliver(self, on=0):
        if self.unread[on]:
            self.events.apply(self.fleet.endpoint(on), self.unread[on], self.fleet.now)
            self.unread[on].clear()

    def _run(self, number, prompt, session, on_first_token):
        engine = self.engines[number]
        job = Job(block_hashes(prompt + REPLY, ""), len(prompt) // 4, len(REPLY) // 4, session=session)
        engine.add(job)
        self.fleet.advance(engine.profile.api_server_s(job.prompt_tokens))
        while (step_s := engine.begin()) is not None:
            self.fleet.advance(step_s)
            if engine.finish().started:
                on_first_token()
            if self.delivers:
                self.deliver(number)
        return job

    def _scrape(self, number):
        stats = self.engines[number].stats
        self.fleet.scrape(
            number,
            kv_cache_tokens=self.engines[number].profile.kv_cache_tokens,
            cache_queried_tokens_total=stats.cache_queried_tokens_total,
            cache_hit_tokens_total=stats.cache_hit_tokens_total,
            external_hit_tokens_total=stats.offload_hit_tokens_total,
        )


class Conversation:
    def __init__(self, name, opening=b"", first_bytes=20_000):
        self._name = name
        self._previous_turn_bytes = None
        self.prompt = opening + text(name, first_bytes)

    def take_turn(self, engines, **fields):
        served = engines.ask(self.prompt, self._previous_turn_bytes, **fields)
        self._previous_turn_bytes = len(self.prompt)
        self.prompt += REPLY + text(f"{self._name} {len(self.prompt)}", 1200)
        return served
