"""Waiting requests that share most of their prompt, so that they can go while it is cached."""

from itertools import chain, islice

from routing.queue.lines import Waiter


class Followers:
    def __init__(self) -> None:
        self._by_block: dict[int, dict[int, Waiter]] = {}  # By the middle block of the prompt, and then by serial.
        self._block_of: dict[int, int] = {}  # By serial. A reload that rewrites a ticket's model changes its blocks.

    def add(self, waiter: Waiter) -> None:
        blocks = waiter.ticket.blocks
        block = self._block_of[waiter.serial] = blocks[len(blocks) // 2] if blocks else 0
        self._by_block.setdefault(block, {})[waiter.serial] = waiter

    def discard(self, waiter: Waiter) -> None:
        if (block := self._block_of.pop(waiter.serial, None)) is not None:
            del self._by_block[block][waiter.serial]
            if not self._by_block[block]:
                del self._by_block[block]

    def take_those_of(self, leader: Waiter, most: int) -> list[Waiter]:
        """None of them leads in its turn, or a popular prefix would keep the head of the line."""
        if leader.serial not in self._block_of:
            return []
        self.discard(leader)
        sharing = (self._by_block[block].values() for block in leader.ticket.blocks if block in self._by_block)
        followers = list(islice(chain.from_iterable(sharing), most))
        for follower in followers:
            self.discard(follower)
        return followers
