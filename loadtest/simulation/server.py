"""A model server on the virtual clock."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from loadtest.engine.api_server import ApiServer
from loadtest.engine.model import Engine, Job, Profile
from loadtest.simulation.timeline import Alarm, Timeline
from loadtest.workloads.prompts import Transcript
from routing.kv_cache.events.changes import Change
from routing.model.load import Load

ENGINE_BLOCK_TOKENS = 64


@dataclass(frozen=True)
class Callbacks:
    """How a server tells of a job's progress. None is called from within `accept`, or after `abort`."""

    first_token: Callable[[Job], None]
    finished: Callable[[Job], None]
    lost: Callable[[Job], None]  # The server died with the job unfinished.


class Server:
    def __init__(self, profile: Profile, reports_cache: bool, timeline: Timeline, callbacks: Callbacks) -> None:
        self.alive = True
        self._engine = Engine(profile, ENGINE_BLOCK_TOKENS)
        self._api_server = ApiServer(profile)
        self._tokenizing: dict[Job, None] = {}
        self._reports_cache = reports_cache
        self._timeline = timeline
        self._callbacks = callbacks
        self._steps_end = Alarm(timeline, self._finish)
        self._began_s: float | None = None  # None: the engine is idle.

    def accept(self, transcript: Transcript, output_tokens: int, owner: object, session: str | None = None) -> Job:
        """Raises ValueError for a request that could never run."""
        blocks = transcript.with_reply(output_tokens).block_hashes(ENGINE_BLOCK_TOKENS)
        job = Job(blocks, transcript.tokens, output_tokens, owner, session)
        self._engine.check(job)
        self._tokenizing[job] = None
        queued_at_s = self._api_server.receive(job.prompt_tokens, self._timeline.now_s)
        self._timeline.at(queued_at_s, partial(self._enqueue, job))
        return job

    def publish_to(self, subscriber: Callable[[Change], None]) -> None:
        self._engine.cache.publish = subscriber

    def abort(self, job: Job) -> None:
        """The client has hung up."""
        self._tokenizing.pop(job, None)
        self._interrupt()
        self._engine.abort(job)

    def slow_down(self, slowdown: float) -> None:
        self._interrupt()
        self._engine.slowdown = slowdown

    def kill(self) -> None:
        self.alive = False
        engine = self._engine
        for job in [*self._tokenizing, *engine.waiting, *engine.prefilling, *engine.decoding]:
            self._tokenizing.pop(job, None)
            engine.abort(job)
            self._callbacks.lost(job)

    def load(self) -> Load:
        """What a scrape would read now."""
        engine = self._engine
        stats = engine.stats
        cache = self._reports_cache
        return Load(
            stats.waiting_requests,
            stats.running_requests,
            kv_cache_used_fraction=stats.kv_cache_used_fraction if cache else None,
            kv_cache_tokens=engine.profile.kv_cache_tokens if cache else None,
            prompt_tokens_total=engine.prompt_tokens_total,
            cache_queried_tokens_total=stats.cache_queried_tokens_total if cache else None,
            cache_hit_tokens_total=stats.cache_hit_tokens_total if cache else None,
            external_hit_tokens_total=stats.offload_hit_tokens_total if cache else None,
        )

    def _enqueue(self, job: Job) -> None:
        if job not in self._tokenizing:  # It was aborted meanwhile.
            return
        del self._tokenizing[job]
        self._engine.add(job)
        if self._began_s is None:
            self._begin()
        else:
            self._interrupt()

    def _interrupt(self) -> None:
        """Ends a run of decode steps with the step under way, so that the scheduler sees what has changed."""
        if self._began_s is not None:
            seconds = self._engine.interrupt(self._timeline.now_s - self._began_s)
            self._steps_end.no_later_than(self._began_s + seconds)

    def _begin(self) -> None:
        seconds = self._engine.begin()
        self._began_s = None if seconds is None else self._timeline.now_s
        if seconds is not None:
            self._steps_end.no_later_than(self._timeline.now_s + seconds)

    def _finish(self) -> None:
        progress = self._engine.finish()
        self._begin()
        for job in progress.started:
            self._callbacks.first_token(job)
        for job in progress.finished:
            self._callbacks.finished(job)
