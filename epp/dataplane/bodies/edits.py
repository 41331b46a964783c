"""Sets members of a request's JSON body, such as `cache_salt`."""

import re
from collections.abc import Sequence

from msgspec import Raw, Struct

from epp.dataplane.bodies.model_name import Member

_NO_MEMBERS = re.compile(rb"\s*\{\s*\}")


class Edit(Struct, frozen=True, gc=False):
    member: Member
    value: bytes  # JSON.
    replaces: bool  # The body has the member already, and its last value is of a kind that `member` replaces.


def edited(body: bytes, edits: Sequence[Edit]) -> list[bytes | memoryview]:
    """The new body, in pieces. Unless an edit replaces a member, it is neither parsed nor copied."""
    added = []
    for edit in edits:
        if edit.replaces and (replaced := edit.member.replaced(body, Raw(edit.value))) is not body:
            body = replaced
        else:
            added.append(b'"%b":%b' % (edit.member.name.encode(), edit.value))
    if not added:
        return [body]
    # They go last: of two members with one name, both engines take the last.
    comma = b"" if _NO_MEMBERS.match(body) else b","
    return [memoryview(body)[: body.rindex(b"}")], b"%b%b}" % (comma, b",".join(added))]
