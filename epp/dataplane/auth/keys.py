"""API keys: who a caller is, and which models it may use. Only a key's hash is ever stored."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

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

    def __post_init__(self) -> None:
        if self.sha256 == hash_of(""):
            raise ValueError("this is the hash of no key at all, which would admit anyone. Use `epp keys create`")

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models

    def denial(self, request: Request, body: bytes) -> Refusal | None:
        if self.models is None:
            return None
        # Parsers disagree on which of two values counts, so ours might check one while the server runs the other.
        # A form has a model only if it names just one.
        is_form = request.headers.get("content-type", "").startswith("multipart/")
        is_stored = stored_response_id(request.path)  # The server ignores such a request's body.
        if not request.model or is_stored or not (is_form or names_model_once(body)):
            return Refusal(Reason.INVALID_BODY, "This API key needs a request that names its model exactly once.")
        if not self.allows(request.model):
            return Refusal(Reason.MODEL_NOT_ALLOWED, f"This API key may not use the model {request.model[:200]!r}.")
        return None


class Keyring:
    def __init__(self, keys: Iterable[ApiKey]) -> None:
        self._keys = {key.sha256: key for key in keys}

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

    def identify(self, request: Request) -> tuple[Request, ApiKey | None]:
        """While keys are on, what the client claimed by header is replaced with what its key says."""
        if self._keyring is None:
            return request, None
        key = self._keyring.find(request.headers)
        tenant = (key.tenant or key.name) if key else DEFAULT_TENANT
        priority = key.priority if key else None
        return replace(request, tenant=tenant, priority=priority, objective=None, model_override=None), key
