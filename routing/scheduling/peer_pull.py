"""Names the peer from which an endpoint should load a prompt's prefix, where llm-d's sidecar can arrange that."""

from itertools import islice

from routing.kv_cache.cache_model import CacheModel
from routing.model.endpoint import Endpoint
from routing.model.request import Ticket
from routing.scheduling.group import SHORTLIST_HOLDERS
from routing.scheduling.members import Members


def pull_source(cache: CacheModel, members: Members, endpoint: Endpoint, ticket: Ticket) -> Endpoint | None:
    """`endpoint` is the one that computes the prompt."""
    side = members.side_of(endpoint)

    def can_serve(peer: Endpoint) -> bool:
        if peer.rank_index:  # The sidecar finds a peer by its port, and so reaches only the first rank there.
            return False
        if peer.health.ejected or peer in members.drained:
            return False
        # Another revision's KV cache may not fit this engine.
        return peer.address != endpoint.address and members.side_of(peer) == side

    holders = (members.by_id[holder.id] for holder in cache.best_holders_in_any_tier(ticket.blocks))
    peers = list(islice(filter(can_serve, holders), SHORTLIST_HOLDERS))
    source = cache.pull_source(endpoint, ticket, peers)
    return next((peer for peer in peers if peer is source), None)
