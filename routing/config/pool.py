"""How a pool routes. `traffic` uses OME's field names, `limits` HyperPod's, `modelRewrites` InferenceModelRewrite's."""

from typing import Annotated, Literal

from msgspec import Meta

from routing.config.kv_offload import KvOffload
from routing.config.roles import DECODE_ROLE, Encode, LabelRule, Prefill
from routing.config.rollout import Rollout
from routing.config.schema import Count, Duration, Name, Positive, Quantity, Settings, Weight, matching
from routing.config.scored import Scoring
from routing.config.shedding import MissesObjective, Shedding

BUILT_IN_ALGORITHMS = ("Auto", "Scored", "ConsistentHash", "RoundRobin", "LeastRequest", "Random")
# Or the name of a policy that another package installs.
Algorithm = Annotated[str, Meta(min_length=1, examples=list(BUILT_IN_ALGORITHMS))]
PoolName = Annotated[
    str, matching("[A-Za-z0-9][A-Za-z0-9._-]*", "letters, digits, `.`, `_` and `-`, starting with a letter or a digit")
]


class Header(Settings, frozen=True):
    name: Name


class Cookie(Settings, frozen=True):
    name: Annotated[str, matching(r"[\w.!#$%&'*+^`|~-]+", "a cookie name with no spaces, `=`, `;` or other separators")]
    ttl_seconds: Count = 0


class KeySource(Settings, frozen=True):
    """Where a caller's key is found."""

    type: Literal["Header", "Cookie", "SourceIP", "Body"]
    headers: tuple[Header, ...] = ()
    cookie: Cookie | None = None
    body_field: Name | None = None

    def __post_init__(self) -> None:
        sources = {
            "Header": ("headers", self.headers),
            "Cookie": ("cookie", self.cookie),
            "Body": ("bodyField", self.body_field),
        }
        for kind, (key, given) in sources.items():
            if kind == self.type and not given:
                raise ValueError(f"type {kind} needs `{key}` (MissingHashKey)")
            if kind != self.type and given:
                raise ValueError(f"type {self.type} does not use `{key}`; remove it (MultipleHashKeys)")


class ConsistentHash(KeySource, frozen=True):
    load_factor: Annotated[float, Meta(ge=1)] = 1.25


class EndpointOverride(Settings, frozen=True):
    type: Literal["Header"]
    headers: tuple[Header, ...] = ()

    def __post_init__(self) -> None:
        if not self.headers:
            raise ValueError("type Header needs `headers` (MissingEndpointOverrideKey)")


class Split(Settings, frozen=True):
    label: Name
    weights: dict[str, Weight]
    key: KeySource | None = None

    def __post_init__(self) -> None:
        if not any(self.weights.values()):
            raise ValueError("no traffic could flow: give at least one weight above 0")


class Traffic(Settings, frozen=True):
    algorithm: Algorithm = "Auto"
    consistent_hash: ConsistentHash | None = None
    endpoint_override: EndpointOverride | None = None
    split: Split | None = None
    scored: Scoring | None = None
    selector: tuple[LabelRule, ...] | None = None  # Only these endpoints answer requests.
    prefill: Prefill | None = None
    encode: Encode | None = None
    shedding: tuple[Shedding, ...] = ()

    def __post_init__(self) -> None:
        if self.algorithm == "ConsistentHash" and not self.consistent_hash:
            raise ValueError("algorithm ConsistentHash needs a `consistentHash` block (MissingConsistentHashSpec)")
        if self.algorithm != "ConsistentHash" and self.consistent_hash:
            raise ValueError("`consistentHash` needs `algorithm: ConsistentHash` (UnexpectedConsistentHashSpec)")
        if self.algorithm != "Scored" and self.scored:
            raise ValueError("`scored` needs `algorithm: Scored`")

    @property
    def predicts_latency(self) -> bool:
        """Whatever the algorithm itself needs."""
        scorings = self.scored, self.prefill and self.prefill.scored, self.encode and self.encode.scored
        sheds_by_it = any(isinstance(rule, MissesObjective) for rule in self.shedding)
        return sheds_by_it or any(scoring.predicts_latency for scoring in scorings if scoring)

    @property
    def answering(self) -> tuple[LabelRule, ...]:
        if self.selector is not None:
            return self.selector
        return (DECODE_ROLE,) if self.prefill or self.encode else ()


class ModelName(Settings, frozen=True):
    value: Name
    type: Literal["Exact"] = "Exact"


class ModelMatch(Settings, frozen=True):
    model: ModelName


class RewriteTarget(Settings, frozen=True):
    model_rewrite: Name
    weight: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None


class ModelRewrite(Settings, frozen=True):
    targets: Annotated[tuple[RewriteTarget, ...], Meta(min_length=1)]
    matches: tuple[ModelMatch, ...] = ()
    name: str = ""

    def __post_init__(self) -> None:
        weights = [target.weight for target in self.targets]
        if None in weights and any(weight is not None for weight in weights):
            raise ValueError("give a `weight` to every target or to none")
        if all(weight == 0 for weight in weights):
            raise ValueError("no traffic could flow: give at least one weight above 0")


class Limits(Settings, frozen=True):
    """Per endpoint."""

    max_concurrent_requests: Positive | None = None
    max_queue_size: Count = 0
    overflow_status_code: Annotated[int, Meta(ge=400, le=599)] = 429


class Saturation(Settings, frozen=True):
    """When a pool counts as full. The defaults are the Go EPP's."""

    queue_depth: Annotated[float, Meta(gt=0)] = 5
    kv_cache_use: Annotated[float, Meta(gt=0, le=1)] = 0.8
    # Either of these replaces the two above by what the picker has in flight on the mean endpoint.
    concurrent_requests: Positive | None = None
    concurrent_tokens: Positive | None = None
    threshold: Annotated[float, Meta(gt=0)] = 1


Order = Literal["Policy", "Deadline"]


class LeastServed(Settings, frozen=True):
    """The tenant that has lately been served the fewest tokens goes first. The defaults are the Go EPP's."""

    half_life: Duration = Duration(60)  # 0: service never fades.
    service_weight: Weight = 0.8
    wait_weight: Weight = 0.2


class Band(Settings, frozen=True):
    """Settings for the waiting requests of one priority. With no `priority`, of each priority not listed."""

    priority: int | None = None
    max_requests: Quantity | None = None
    max_bytes: Quantity | None = None
    order: Order | None = None


class Queue(Settings, frozen=True):
    max_wait: Duration | None = None
    timeout: Duration = Duration(60)
    empty_pool_timeout: Duration = Duration(0)
    max_requests: Quantity = Quantity(10_000)
    max_bytes: Quantity = Quantity(256 * 2**20)
    bands: tuple[Band, ...] = ()
    fair: bool = True
    fair_by: Literal["Tokens", "Requests"] | None = None  # By default, tokens under Auto and requests otherwise.
    least_served: LeastServed | None = None  # In place of `fair_by`.
    order: Order = "Policy"
    flow_control: bool = False
    saturation: Saturation = Saturation()
    hold_buffered: bool = False

    def __post_init__(self) -> None:
        if self.least_served and (self.fair_by or not self.fair):
            raise ValueError("`leastServed` decides between tenants itself: remove it, or `fair` and `fairBy`")

    def band_for(self, priority: int) -> Band | None:
        bands = {band.priority: band for band in self.bands}
        return bands.get(priority) or bands.get(None)

    def order_for(self, priority: int) -> Order:
        band = self.band_for(priority)
        return (band and band.order) or self.order


class Fallback(Settings, frozen=True):
    pool: PoolName
    model: Name | None = None  # Absent: the same name, or else that pool's only model.


class Objective(Settings, frozen=True):
    """A class of requests."""

    priority: int = 0
    ttft: Duration | None = None
    tpot: Duration | None = None

    def __post_init__(self) -> None:
        if 0.0 in (self.ttft, self.tpot):
            raise ValueError("no request could meet a `ttft` or `tpot` of 0: leave it out")


_NO_OBJECTIVE = Objective()


class PoolSettings(Settings, frozen=True):
    name: PoolName
    models: tuple[Name, ...] = ()
    traffic: Traffic = Traffic()
    model_rewrites: tuple[ModelRewrite, ...] = ()
    objectives: dict[str, int | Objective] = {}  # A number is a priority.
    limits: Limits = Limits()
    queue: Queue = Queue()
    kv_offload: KvOffload = KvOffload()
    warm_up: Duration = Duration(30)
    rollout: Rollout | None = None
    fallback_to: tuple[Fallback, ...] = ()

    def __post_init__(self) -> None:
        if self.rollout and self.traffic.split:
            raise ValueError("`rollout` sets the pool's weights itself: remove it or `traffic.split`")

    @property
    def is_fair_by_tokens(self) -> bool:
        return self.queue.fair_by == "Tokens" if self.queue.fair_by else self.traffic.algorithm == "Auto"

    def objective(self, name: str | None) -> Objective:
        written = self.objectives.get(name, _NO_OBJECTIVE) if name else _NO_OBJECTIVE
        return Objective(written) if isinstance(written, int) else written


class BudgetSettings(Settings, frozen=True):
    """Tokens for a calendar day or month, in UTC."""

    tokens: Quantity
    per: Literal["day", "month"]


class Tenant(Settings, frozen=True):
    """Quotas are in tokens a minute. As in OME, no `borrowingLimit` borrows none, and no `lendingLimit` lends all."""

    name: Name
    nominal: Quantity | None = None
    cohort: str = "default"
    borrowing_limit: Quantity = Quantity(0)
    lending_limit: Quantity | None = None
    budget: BudgetSettings | None = None

    def __post_init__(self) -> None:
        if self.nominal is None:
            if self.borrowing_limit or self.lending_limit is not None:
                raise ValueError("a tenant that borrows or lends needs `nominal`, its own tokens a minute")
            if not self.budget:
                raise ValueError("give the tenant `nominal` (tokens a minute), a `budget`, or both")
        elif self.lending_limit is not None and self.lending_limit > self.nominal:
            raise ValueError("a tenant cannot lend more than it has: lower `lendingLimit` to `nominal` or less")
