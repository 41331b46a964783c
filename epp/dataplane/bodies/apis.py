"""The inference APIs whose prompts we can read."""

import re
from enum import Enum
from functools import lru_cache

REMEMBERED_PATHS = 32
RESPONSES_OPERATIONS = "compact", "input_tokens", "render"  # They stand where an id would.
_STORED_RESPONSE = re.compile(r"/responses/([^/]+)(?:/cancel|/input_items)?$")
_NOT_CACHED = ("/tokenize", "/detokenize", "/count_tokens", "/input_tokens", "/audio/speech", "/images/generations")
_STATELESS = ("tokenize", "/count_tokens", "/speech", "/transcriptions", "/translations", "/generations", "/edits")


class Api(Enum):
    """Known by the path's ending, since a gateway may not have removed its own prefix yet."""

    CHAT = "/chat/completions"
    COMPLETIONS = "/completions"
    EMBEDDINGS = "/embeddings"
    RESPONSES = "/responses"
    MESSAGES = "/messages"
    COMPACT = "/responses/compact"
    GENERATE = "/generate"  # SGLang's own, and vLLM's /inference/v1/generate.
    OTHER = ""


_ENDINGS = [(api.value, api) for api in Api]


@lru_cache(maxsize=REMEMBERED_PATHS)
def api_of(path: str) -> Api:
    for ending, api in _ENDINGS:
        if path.endswith(ending):
            return api
    return Api.OTHER


def is_other_text(path: str) -> bool:
    """Whether the body is all text for a model, though in no shape that we read."""
    return path.endswith(("/completions/batch", "/embed", "/rerank", "/score", "/pooling", "/classify"))


def may_be_cached(path: str) -> bool:
    """Whether an engine may cache what the body holds. A path that we do not know counts."""
    return not path.endswith(_NOT_CACHED)


@lru_cache(maxsize=REMEMBERED_PATHS)
def may_store(path: str) -> bool:
    """Whether a request may leave something on its server. One to a path that we do not know may."""
    api = api_of(path)
    if api is Api.OTHER:
        return not is_other_text(path) and not path.endswith(_STATELESS)
    return api in (Api.RESPONSES, Api.COMPACT)


def stored_response_id(path: str) -> str | None:
    match = "/responses/" in path and _STORED_RESPONSE.search(path)
    return match[1] if match and match[1] not in RESPONSES_OPERATIONS else None
