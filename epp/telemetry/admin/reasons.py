"""A decision in one plain sentence, and what the figures behind it mean."""

from epp.telemetry.admin.decisions import state_of, summary
from epp.telemetry.admin.words import listed, percent, seconds
from routing.model.record import RequestRecord

# By `Choice.by`.
_REASONS = {
    "RoundRobin": "it was next in turn",
    "Random": "it was drawn at random",
    "LeastRequest": "it had the fewest requests",
    "Scored": "it came first by the configured scores",
    "ConsistentHash": "the request's key hashes to it",
    "ConsistentHash, spilled": "the endpoint that the request's key hashes to had too many requests",
    "endpointOverride": "the request named it",
    "previous_response_id": "it stored the previous response",
}
_MEANINGS = {
    "cost_s": "The times in this row, weighted and added up, in seconds. The lowest wins, if it can start soon",
    "wait_s": "Seconds of other requests' prefill that would come first",
    "prefill_s": "Seconds to compute the part of the prompt that is not cached",
    "decode_s": "Seconds that it would add to its own reply and to the running ones",
    "eviction_s": "Seconds to compute again what it would push out of the cache",
    "no_room_s": "Seconds until the KV cache has room for it",
    "cached_tokens": "Tokens of the prompt that are expected to be cached there",
    "requests": "Requests that were already there",
    "score": "The other columns, weighted and added up. Higher is better",
}


def sentence(record: RequestRecord) -> str:
    if record.refusal:
        return f"Refused: {record.refusal.message}"
    if record.standing:
        return f"Waiting for {record.standing.waits_for}."
    if not record.choice:
        return f"The client left while it waited for {record.waited_for or 'an endpoint'}."
    ending = " It was cut short." if state_of(record) == "cut short" else ""
    if record.outcome and (status := record.outcome.status or 0) >= 400:
        ending = f" It failed with {status}."
    wait = f" It first waited {seconds(record.waited_s)} for {record.waited_for}." if record.waited_for else ""
    return f"Sent to {where_and_why(record)}.{wait}{ending}"


def where_and_why(record: RequestRecord) -> str:
    """Of a request that was given an endpoint."""
    brief = summary(record)
    if record.failed_on:
        why = f"the request had failed on {listed([endpoint.name for endpoint in record.failed_on])}"
    elif record.left_the_offer:
        why = "the proxy chose it"
    elif brief["by"] != "Auto":
        why = _REASONS.get(brief["by"], f"{brief['by']} ranked it first")
    elif cached := brief["expected_cached"]:
        why = f"it holds {percent(cached)} of the prompt"
    else:
        why = "a new prompt there, placed by load"
    first_token = "" if brief["ttft_s"] is None else f"; first token in {seconds(brief['ttft_s'])}"
    return f"{brief['endpoint']}: {why}{first_token}"


def meaning_of(column: str, policy: str) -> str:
    if policy == "Scored" and column != "score":
        return "That scorer's mark, before its weight. Higher is better"
    return _MEANINGS.get(column, f"A figure of {policy}'s own")
