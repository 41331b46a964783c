"""Waiting requests that share most of their prompt, so that they can go while it is cached."""

from itertools import chain, islice

from routing.queue.lines import Waiter


class Followers:
    def __init__(self) -> None:
        self._by_block: dict[int, dict[int, Waiter]] = {}  # By the middle block of the prompt, and then by serial.

    def __contains__(self, waiter: Waiter) -> bool:
        return waiter.serial in self._by_block.get(_middle_block(waiter), ())

    def add(self, waiter: Waiter) -> None:
        self._by_block.setdefault(_middle_block(waiter), {})[waiter.serial] = waiter

    def discard(self, waiter: Waiter) -> None:
        if waiter in self:
            block = _middle_block(waiter)
            del self._by_block[block][waiter.serial]
            if not self._by_block[block]:
                del self._by_block[block]

    def take_those_of(self, leader: Waiter, most: int) -> list[Waiter]:
        """None of them leads in its turn, or a popular prefix would keep the head of the line."""
        if leader not in self:
            return []
        self.discard(leader)
        sharing = (self._by_block[block].values() for block in leader.ticket.blocks if block in self._by_block)
        followers = list(islice(chain.from_iterable(sharing), most))
        for follower in followers:
            self.discard(follower)
        return followers


def _middle_block(waiter: Waiter) -> int:
    blocks = waiter.ticket.blocks
    return blocks[len(blocks) // 2] if blocks else 0
