"""The tier below the GPU's KV cache, to which engines offload blocks."""

from routing.config.schema import Positive, Quantity, Settings


class PeerPull(Settings, frozen=True):
    """llm-d's sidecar can have an engine load a prefix from another engine's tier."""

    min_tokens: Positive | None = None  # That the peer must hold beyond the endpoint. Absent: whenever it saves work.


class KvOffload(Settings, frozen=True):
    tokens: Quantity | None = None  # The tier's size on each endpoint. Absent: from the engine. 0: there is none.
    peer_pull: PeerPull | None = None
