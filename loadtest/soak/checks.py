"""What must hold of each request, and of the picker over time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from loadtest.soak.traffic import ALIAS, REWRITTEN_MODELS, UPLOAD_PATH, Answer, Call
from loadtest.soak.witness import HANGS, Visit

# Room for the picker's bounded memories, which are still filling after half an hour.
MAX_GROWTH_BYTES = 16 * 2**20
# An allocator keeps freed bodies for reuse. Envoy's may keep them for good; the picker's lets go within minutes.
ALLOCATOR_BYTES = 64 * 2**20
MAX_GROWTH_FILES = 8
SHOWN_PROBLEMS = 10
MAX_LOST_TO_A_HANG = 3  # A hung endpoint can be told from a slow one only by requests that it does not answer.
RESENT_STATUSES = (401, 403, 429, 502, 503)
PASSED_ON = (("error", 500), ("garbage", 200))


class Check(Enum):
    FAILURES = "no request fails that a healthy endpoint could have taken"
    REQUEST_BYTES = "requests arrive unchanged, and again only after a failure"
    REPLY_BYTES = "replies arrive unchanged"
    RESERVATIONS = "reservations and streams end at zero"
    BUFFERS = "buffered bytes end at zero"
    MEMORY = "memory stays flat"
    FILES = "open files stay flat"
    REPLACEMENTS = "each new configuration, certificate and picker takes over"
    LOG = "no picker crashes or logs an error"


@dataclass(frozen=True, slots=True)
class Footprint:
    memory_bytes: int
    files: int


class _Hang(NamedTuple):
    """As one picker meets it. A successor must find it again, as must a picker whose pool it leaves and rejoins."""

    endpoint: str
    began_at_s: float
    introductions: int


@dataclass
class Findings:
    requests: Counter[str] = field(default_factory=Counter)  # By how they ended.
    events: Counter[str] = field(default_factory=Counter)
    lost_to_hangs: Counter[_Hang] = field(default_factory=Counter)
    figures: list[str] = field(default_factory=list)
    problems: dict[Check, list[str]] = field(default_factory=dict)

    def fail(self, check: Check, detail: str) -> None:
        self.problems.setdefault(check, []).append(detail)

    def judge_request(self, call: Call, answer: Answer, visits: Sequence[Visit]) -> None:
        """A reply whose headers were sent cannot be resent, and a 500 or a 200 with garbage is passed on by design."""

        def dropped_meanwhile(seen: Visit) -> bool:
            return seen.connection.dropped_at_s <= answer.ended_at_s

        def has_failed(seen: Visit) -> bool:
            return seen.status in RESENT_STATUSES or seen.fault in HANGS or dropped_meanwhile(seen)

        visit = visits[-1] if visits else Visit(answer.endpoint or "no endpoint")
        story = f"{call.id} ({call.path}, {call.model}, {len(call.body)} bytes) on {visit.endpoint}"
        delivered = [seen for seen in visits if seen.request is not None]
        name_for_body = _acceptable_bodies(call)
        if any(seen.request not in name_for_body for seen in delivered):
            self.fail(Check.REQUEST_BYTES, f"{story} arrived as {[len(seen.request or b'') for seen in visits]} bytes")
        needless = not all(map(has_failed, delivered[:-1]))
        if needless or len({seen.endpoint for seen in delivered}) < len(delivered):
            self.fail(Check.REQUEST_BYTES, f"{story} was resent: {[(seen.endpoint, seen.status) for seen in visits]}")

        is_servers = answer.status is not None and answer.status == visit.status
        served_name = name_for_body.get(visit.request or b"", call.model)
        due = visit.reply.replace(f'"model":"{served_name}"'.encode(), f'"model":"{call.model}"'.encode())
        intact = visit.finished and answer.body == due if answer.complete else due.startswith(answer.body)
        if is_servers and not intact:
            self.fail(Check.REPLY_BYTES, f"{story} gave {len(answer.body)} bytes that are not the {len(due)} sent")

        usual_status = 404 if call.path == UPLOAD_PATH else 200  # The simulated server transcribes nothing.
        if answer.gave_up:
            ending = "lost to a hung endpoint"
            hang = _Hang(visit.endpoint, visit.fault_began_at_s, visit.introductions)
            self.lost_to_hangs[hang] += 1
            if (lost := self.lost_to_hangs[hang]) > MAX_LOST_TO_A_HANG:
                self.fail(Check.FAILURES, f"{story} is number {lost} to be lost to one {visit.fault}")
        elif answer.error is None and not answer.complete and answer.status in (None, usual_status):
            ending = "client hung up"
        elif answer.error is None and is_servers and (visit.fault, visit.status) in PASSED_ON:
            ending = "faulty endpoint's 500 or garbage"
        elif answer.error is None and is_servers and answer.status == usual_status:
            ending = "answered" if len(delivered) == 1 else "answered when resent"
            if any(seen.fault in HANGS for seen in delivered[:-1]):
                ending = "answered when taken from a hung endpoint"
        elif visit.status == usual_status and dropped_meanwhile(visit):
            ending = "cut after its reply began" if visit.reply else "cut between its headers and its reply"
        else:
            ending = "unexplained"
            met = [(seen.fault, seen.status, "dropped" if dropped_meanwhile(seen) else "open") for seen in visits]
            got = answer.error or bytes(answer.body[:200])
            self.fail(Check.FAILURES, f"{story} met {met}, and got {answer.status} {got!r}")
        self.requests[ending] += 1

    def judge_growth(
        self, name: str, samples: Sequence[Footprint], allocator_lets_go: bool, spare_files: float = 0
    ) -> None:
        """Compares the second quarter's floor with the last's: work in flight lifts the peaks, and a leak the floor."""
        quarter = len(samples) // 4
        early, late = (
            Footprint(min(sample.memory_bytes for sample in part), min(sample.files for sample in part))
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        memory = f"{name} went from {early.memory_bytes / 2**20:.1f} to {late.memory_bytes / 2**20:.1f} MiB"
        allowed_bytes = MAX_GROWTH_BYTES + (0 if allocator_lets_go else ALLOCATOR_BYTES)
        memory += f" (it may grow by {allowed_bytes // 2**20})"
        self.figures.append(f"{memory}, and from {early.files} to {late.files} open files")
        if late.memory_bytes - early.memory_bytes > allowed_bytes:
            self.fail(Check.MEMORY, memory)
        if late.files - early.files > MAX_GROWTH_FILES + spare_files:
            self.fail(Check.FILES, f"{name} went from {early.files} to {late.files}")

    def report(self) -> str:
        lines = [f"{self.requests.total()} requests: {_listed(self.requests)}", f"Events: {_listed(self.events)}"]
        lines += self.figures
        if hangs := Counter(self.lost_to_hangs.values()):
            lines.append("Hangs that lost " + ", ".join(f"{lost}: {hangs[lost]}" for lost in sorted(hangs)))
        for check in Check:
            problems = self.problems.get(check, [])
            lines.append(f"FAILED  {check.value} ({len(problems)})" if problems else f"ok      {check.value}")
            lines += [f"          {problem}" for problem in problems[:SHOWN_PROBLEMS]]
        return "\n".join(lines)


def _acceptable_bodies(call: Call) -> dict[bytes, str]:
    """What an endpoint may receive, and the model that each names. A call's own `model` is its first member."""
    names = REWRITTEN_MODELS if call.model == ALIAS else [call.model]
    return {call.body.replace(call.model.encode(), name.encode(), 1): name for name in names}


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())
