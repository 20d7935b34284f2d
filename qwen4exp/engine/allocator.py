"""Hand out the pool's memory as pages and as snapshots' slots, which lie over the same bytes.

Pages are taken from the low end and slots from the high one. So each kind tends to stay together,
and the traffic decides how much there is of each.
"""

from collections.abc import Iterable

from qwen4exp.model.state import Block, StatePool
from qwen4exp.ops.batch import SCRATCH

_OTHER: dict[Block, Block] = {"slot": "page", "page": "slot"}


class Allocator:
    def __init__(self, pool: StatePool) -> None:
        self._pool = pool
        # A block's users are its holders, or else the held blocks of the other kind that it meets.
        self._users = {block: [0] * count for block, count in pool.counts.items()}
        self._is_free = {block: bytearray([1]) * count for block, count in pool.counts.items()}
        for slot in range(pool.slots + 1):  # These are for running requests.
            self._take("slot", slot)
        self._take("page", SCRATCH)

    @property
    def free_pages(self) -> int:
        return self._is_free["page"].count(1)

    def take(self, block: Block) -> int | None:
        is_free = self._is_free[block]
        if (number := is_free.find(1) if block == "page" else is_free.rfind(1)) < 0:
            return None
        self._take(block, number)
        return number

    def share(self, pages: Iterable[int]) -> None:
        """Add a holder to pages that have one."""
        users = self._users["page"]
        for page in pages:
            users[page] += 1

    def release(self, block: Block, numbers: Iterable[int]) -> None:
        users = self._users[block]
        for number in numbers:
            users[number] -= 1
            if not users[number]:
                self._is_free[block][number] = 1
                self._count(_OTHER[block], self._overlapping(block, number), -1)

    def _take(self, block: Block, number: int) -> None:
        self._count(block, [number], 1)
        self._count(_OTHER[block], self._overlapping(block, number), 1)

    def _count(self, block: Block, numbers: Iterable[int], change: int) -> None:
        users, is_free = self._users[block], self._is_free[block]
        for number in numbers:
            users[number] += change
            is_free[number] = not users[number]

    def _overlapping(self, block: Block, number: int) -> range:
        """Return the blocks of the other kind that share a byte with this one."""
        pool, other = self._pool, _OTHER[block]
        own, start, stride = pool.bytes_of(block, number), pool.starts[other], pool.strides[other]
        first, last = (own.start - start) // stride, (own.stop - 1 - start) // stride
        return range(max(first, 0), min(last + 1, pool.counts[other]))
