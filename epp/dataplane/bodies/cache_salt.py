"""Sets `cache_salt` in a JSON body. An engine shares cached blocks only between requests with the same one."""

import re
from typing import NamedTuple

from epp.dataplane.bodies.model_name import STRING, Member
from epp.dataplane.bodies.prompt_text import EMPTY

_SALT = Member("cache_salt", b"%b|%b" % (STRING, EMPTY))
_NO_MEMBERS = re.compile(rb"\s*\{\s*\}")


class Salt(NamedTuple):
    value: str
    replaces: bool  # The body has a `cache_salt` already, and its last is a string or empty.

    def set_in(self, body: bytes) -> list[bytes | memoryview]:
        """The new body, in pieces. Unless it had a salt, it is neither parsed nor copied."""
        if self.replaces and (replaced := _SALT.replaced(body, self.value)) is not body:
            return [replaced]
        # It goes last: of two members with one name, both engines take the last.
        comma = b"" if _NO_MEMBERS.match(body) else b","
        return [memoryview(body)[: body.rindex(b"}")], b'%b"cache_salt":"%b"}' % (comma, self.value.encode())]
