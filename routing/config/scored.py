"""The settings of `traffic.scored`. Parameters default as the Go EPP's plugins do."""

from typing import Annotated, Literal

from msgspec import Meta

from routing.config.schema import Count, Duration, HeaderName, Name, Positive, Settings, Weight

Scorer = Literal[
    "queue", "kvCache", "prefix", "lora", "coldSpread", "activeRequests", "runningRequests", "tokenLoad", "loadAware",
    "session", "media", "topology", "tieredPrefix", "latency",
]  # fmt: skip
Picker = Literal["MaxScore", "WeightedRandom", "Random"]
Level = Literal["host", "rack", "zone", "region"]  # Nearest first.
Fraction = Annotated[float, Meta(ge=0, le=1)]
AboveZero = Annotated[float, Meta(gt=0)]


class PrefixAffinity(Settings, frozen=True, tag=True):
    """Keeps the endpoints that hold most of the prompt, unless their backlog costs more than `maxPenalty`."""

    threshold: Fraction = 0.8
    exploration: Fraction = 0
    max_penalty: Duration = Duration(18)  # 0: no backlog is too long.
    penalty_from: Literal["Throughput", "Prediction"] = "Throughput"
    prefill_tokens_per_second: AboveZero = 15928
    offloaded_weight: Fraction = 0


class Below(Settings, frozen=True, tag=True):
    """Keeps the endpoints that are below every limit given."""

    queued_requests: AboveZero | None = None
    running_requests: AboveZero | None = None
    active_requests: AboveZero | None = None
    pending_tokens: AboveZero | None = None
    kv_cache_use: AboveZero | None = None
    if_none: Literal["KeepAll", "Refuse"] = "KeepAll"


class Near(Settings, frozen=True, tag=True):
    """For a prefiller or an encoder: keeps the endpoints that are this near to the decoder, if any is."""

    within: Level = "host"


class MeetsObjective(Settings, frozen=True, tag=True):
    """Keeps the endpoints that are predicted to meet the request's latency objectives, if any is."""

    exploration: Fraction = 0.01  # How often it keeps the others instead.


Filter = PrefixAffinity | Below | Near | MeetsObjective


class Prediction(Settings, frozen=True):
    """What a request's latency objectives are compared with."""

    streaming: bool = False  # If not, the objective for the first token is for the whole reply, and TPOT has none.
    tpot_factor: AboveZero = 1  # Multiplies the objective for TPOT.


class Latency(Prediction, frozen=True):
    ttft_weight: Weight = 0.8
    tpot_weight: Weight = 0.2
    headroom: Literal["Least", "Most"] = "Least"  # Least fills one endpoint up to the objective before the next.


class TopologyLabels(Settings, frozen=True):
    host: Name = "kubernetes.io/hostname"
    rack: Name = "topology.kubernetes.io/rack"
    zone: Name = "topology.kubernetes.io/zone"
    region: Name = "topology.kubernetes.io/region"


class Session(Settings, frozen=True):
    header: HeaderName = "x-session-token"
    # Token: the picker writes the header on each response, and the client sends it back. Id: the client makes it up.
    carries: Literal["Token", "Id"] = "Token"


class Scoring(Settings, frozen=True):
    weights: dict[Scorer, Weight] = {}  # Absent: DEFAULT_WEIGHTS.
    filters: tuple[Filter, ...] = ()
    picker: Picker = "MaxScore"
    # The parameters of single scorers.
    affinity_margin: Count = 8
    offloaded_weight: Fraction = 0  # What a token in CPU memory counts for, beside one on the GPU.
    match_length_weight: Fraction = 0
    match_length_scale_tokens: Positive = 8192
    idle_requests: Count = 0
    max_busy_score: Fraction = 1
    full_tokens: Positive = 4_194_304
    full_queue: Positive = 128
    session: Session = Session()
    latency: Latency = Latency()
    remembered_media: Positive = 2048  # For each endpoint.
    topology_labels: TopologyLabels = TopologyLabels()

    @property
    def needs_every_endpoint(self) -> bool:
        """A sample would lose a session's endpoint, or the few that have an adapter, an image or the decoder's host.

        A filter that refuses must also see them all, or it would refuse while some have room.
        """
        singles_out = self.weights.keys() & {"session", "lora", "media", "topology"}
        refuses = any(isinstance(rule, Below) and rule.if_none == "Refuse" for rule in self.filters)
        return bool(singles_out) or refuses or any(isinstance(rule, Near) for rule in self.filters)

    @property
    def predicts_latency(self) -> bool:
        return "latency" in self.weights or any(
            isinstance(rule, MeetsObjective) or (isinstance(rule, PrefixAffinity) and rule.penalty_from == "Prediction")
            for rule in self.filters
        )


DEFAULT_WEIGHTS: dict[Scorer, float] = {"queue": 2, "kvCache": 2, "prefix": 3}
