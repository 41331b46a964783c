"""How far two sequences agree."""

from itertools import takewhile


def shared_length(one, other):
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
