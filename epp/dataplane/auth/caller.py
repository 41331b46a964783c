"""What a key's request may tell an engine. It is kept to its tenant's cache, and steers only if the key may."""

import hmac
from collections.abc import Iterable

from msgspec import Struct

from epp.dataplane.auth.keys import KEY_HEADERS, ApiKey
from epp.dataplane.bodies.apis import may_be_cached
from epp.dataplane.bodies.edits import Edit
from epp.dataplane.bodies.forms import form_names, is_form
from epp.dataplane.bodies.model_name import STRING, Member
from epp.dataplane.bodies.prompt_text import EMPTY
from epp.dataplane.bodies.request_reader import Reading
from epp.dataplane.bodies.steering import STEERING_FIELDS, STEERING_HEADERS, steering_in
from routing.model.outcome import Reason, Refusal

# An engine shares cached blocks only between requests with the same one.
_SALT = Member("cache_salt", b"%b|%b" % (STRING, EMPTY))
_UNREADABLE = Refusal(
    Reason.INVALID_BODY, "With an API key, a body must be one valid JSON object in UTF-8, or a whole multipart form."
)
_BAD_SALT = Refusal(Reason.INVALID_BODY, "`cache_salt` must be one string, of 4 KiB at most.")


class Caller(Struct, frozen=True, gc=False):
    key: ApiKey
    cache_salt: str

    def denial(self, reading: Reading, body: bytes) -> Refusal | None:
        return self.key.denial(reading.request, body) or (self._overreach(reading, body) if body else None)

    def withheld(self, headers: Iterable[str]) -> list[str]:
        """Those of the request's headers that must not reach the engine."""
        prefixes = () if self.key.steer else STEERING_HEADERS
        return [name for name in headers if name in KEY_HEADERS or name.startswith(prefixes)]

    def salt_for(self, reading: Reading) -> Edit | None:
        """A client's own salt is mixed with its tenant's, so no choice of it leads to another tenant's cache."""
        if not reading.fields or not may_be_cached(reading.request.path):
            return None
        salt = self.cache_salt
        if own := reading.own_salt:
            salt = hmac.digest(salt.encode(), own.encode(), "sha256").hex()
        return Edit(_SALT, b'"%b"' % salt.encode(), replaces=bool(reading.fields.cache_salt))

    def _overreach(self, reading: Reading, body: bytes) -> Refusal | None:
        """An engine reads bodies that we cannot, such as UTF-16 or JSON with NaN. They could hold anything."""
        headers = reading.request.headers
        if reading.fields:
            if reading.own_salt is None:
                return _BAD_SALT
            steering = steering_in(reading.fields)
        elif is_form(headers) and (names := form_names(headers["content-type"], body)) is not None:
            steering = [name for name in STEERING_FIELDS if name.encode() in names]
        else:
            return _UNREADABLE
        if self.key.steer or not steering:
            return None
        message = f"This API key may not steer the engine. Leave out `{steering[0]}`, or use a key made with --steer."
        return Refusal(Reason.FIELD_NOT_ALLOWED, message)
