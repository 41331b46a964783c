"""API keys: who a caller is, and which models it may use. Only a key's hash is ever stored."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from epp.dataplane.auth.stored_objects import unchecked_access
from epp.dataplane.bodies.apis import stored_response_id
from epp.dataplane.bodies.model_name import names_model_once
from routing.config.schema import Name, Settings, matching
from routing.model.outcome import Reason, Refusal
from routing.model.request import DEFAULT_TENANT, Request

KEY_HEADERS = ("authorization", "x-api-key")
INVALID_KEY = Refusal(Reason.INVALID_KEY, "The API key is missing or unknown.")


def hash_of(secret: str) -> str:
    """Keys are long and random, so a fast hash is as safe as a slow one."""
    return hashlib.sha256(secret.encode()).hexdigest()


class ApiKey(Settings, frozen=True, omit_defaults=True):
    name: Name
    sha256: Annotated[str, matching("[0-9a-f]{64}", "64 lower-case hex digits, as `epp keys create` writes")]
    tenant: Name | None = None  # Absent: the key's name.
    priority: int = 0
    models: Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None  # Absent: all.
    cache: Name | None = None  # Keys with the same one share cached prompts. Absent: the tenant's name.
    steer: bool = False  # May set an engine's own priority, adapter, rank and the like.

    def __post_init__(self) -> None:
        if self.sha256 == hash_of(""):
            raise ValueError("this is the hash of no key at all, which would admit anyone. Use `epp keys create`")

    @property
    def cache_name(self) -> str:
        return self.cache or self.tenant or self.name

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models

    def denial(self, request: Request, body: bytes) -> Refusal | None:
        return self._model_denial(request, body) or unchecked_access(request, body)

    def _model_denial(self, request: Request, body: bytes) -> Refusal | None:
        is_stored = stored_response_id(request.path)  # The server ignores such a request's body.
        if self.models is None or (is_stored and request.bodyless):  # It runs no model, and its owner is checked.
            return None
        # Parsers disagree on which of two values counts, so ours might check one while the server runs the other.
        # A form has a model only if it names just one.
        is_form = request.headers.get("content-type", "").startswith("multipart/")
        if not request.model or is_stored or not (is_form or names_model_once(body)):
            return Refusal(Reason.INVALID_BODY, "This API key needs a request that names its model exactly once.")
        if not self.allows(request.model):
            return Refusal(Reason.MODEL_NOT_ALLOWED, f"This API key may not use the model {request.model[:200]!r}.")
        return None


def implied_secret(keys: Iterable[ApiKey]) -> str:
    """For a file with no `saltSecret`. Every replica finds the same, and a client would need all of the keys."""
    return hash_of(" ".join(["salt secret", *sorted(key.sha256 for key in keys)]))


class Keyring:
    def __init__(self, keys: Iterable[ApiKey], salt_secret: str | None = None) -> None:
        self._keys = {key.sha256: key for key in keys}
        secret = (salt_secret or implied_secret(self._keys.values())).encode()
        caches = {key.cache_name for key in self._keys.values()}
        self.salts = {cache: hmac.digest(secret, cache.encode(), "sha256").hex() for cache in caches}

    def find(self, headers: Mapping[str, str]) -> ApiKey | None:
        """OpenAI's clients send a bearer token, Anthropic's an `x-api-key`."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = self._keys.get(hash_of(token.strip())) if scheme.lower() == "bearer" else None
        return bearer or self._keys.get(hash_of(headers.get("x-api-key", "")))


class Authenticator:
    """Holds the keys in force. With no keyring, anyone is admitted; with an empty one, nobody."""

    def __init__(self, keyring: Keyring | None = None) -> None:
        self.use(keyring)

    def use(self, keyring: Keyring | None) -> None:
        self._keyring = keyring
        self.wants_key = keyring is not None

    def salt_of(self, key: ApiKey) -> str:
        """For a key that `identify` has just given."""
        assert self._keyring
        return self._keyring.salts[key.cache_name]

    def identify(self, request: Request) -> tuple[Request, ApiKey | None]:
        """While keys are on, what the client claimed by header is replaced with what its key says."""
        if self._keyring is None:
            return request, None
        key = self._keyring.find(request.headers)
        tenant = (key.tenant or key.name) if key else DEFAULT_TENANT
        priority = key.priority if key else None
        request = replace(
            request,
            tenant=tenant,
            authenticated=bool(key),
            key_name=key.name if key else "",
            priority=priority,
            objective=None,
            model_override=None,
        )
        return (replace(request, allowed_models=key.models) if key and key.models else request), key
