"""A model of torch's CUDA caching allocator, and the allocations of work that is done on shapes alone.

The model has fixed segments, as where `expandable_segments` is off or unsupported. That is the harder case.
"""

import itertools
import weakref
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MIB = 2**20


class Trace(TorchDispatchMode):
    """`events` has (number, bytes) where a storage on the meta device is made, and (number, 0) where it is freed."""

    def __init__(self):
        super().__init__()
        self.events, self._seen, self._numbers = [], weakref.WeakSet(), itertools.count()

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if "convolution" in str(operator):  # cuDNN answers channels-last in kind, which the meta device does not
            last = [None if x is None else x.contiguous(memory_format=torch.channels_last) for x in tree_leaves(result)]
            result = tuple(last) if isinstance(result, tuple) else last[0]
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_meta):
            if storage not in self._seen and storage.nbytes():
                self._seen.add(storage)
                self.events.append((number := next(self._numbers), storage.nbytes()))
                weakref.finalize(storage, self.events.append, (number, 0))
        return result

    def peak(self):
        alive, most = {}, 0
        for number, size in self.events:
            alive[number] = size
            most = max(most, sum(alive.values())) if size else most
        return most

    def fits(self, limit):
        allocator, blocks = Allocator(limit), {}
        for number, size in self.events:
            if not size:
                allocator.free(blocks.pop(number))
            elif (block := allocator.allocate(size)) is None:
                return False
            else:
                blocks[number] = block
        return True


@dataclass(eq=False)
class Block:
    size: int
    segment: list
    small: bool
    used: bool = False


def _rounded(size, unit):
    return -(-size // unit) * unit


class Allocator:
    """Best fit, with splitting and merging inside a segment. Only a wholly unused segment can go back to the driver."""

    def __init__(self, limit):
        self.limit, self.segments = limit, []

    def allocate(self, size):
        size = _rounded(size, 512)
        small = size <= MIB
        fitting = (
            b for segment in self.segments for b in segment if not b.used and b.small == small and b.size >= size
        )
        block = min(fitting, key=lambda block: block.size, default=None) or self._new_segment(size, small)
        if block is None:
            return None
        if block.size - size > (0 if small else MIB):
            block.segment.insert(block.segment.index(block) + 1, Block(block.size - size, block.segment, small))
            block.size = size
        block.used = True
        return block

    def free(self, block):
        block.used, segment = False, block.segment
        for earlier, later in reversed(list(itertools.pairwise(segment))):
            if not earlier.used and not later.used:
                earlier.size += later.size
                segment.remove(later)

    def _new_segment(self, size, small):
        size = 2 * MIB if small else 20 * MIB if size < 10 * MIB else _rounded(size, 2 * MIB)
        if self._reserved() + size > self.limit:
            self.segments = [segment for segment in self.segments if any(block.used for block in segment)]
        if self._reserved() + size > self.limit:
            return None
        self.segments.append(segment := [])
        segment.append(Block(size, segment, small))
        return segment[0]

    def _reserved(self):
        return sum(block.size for segment in self.segments for block in segment)
