"""An iterator adapter for files that are read in blocks."""

from collections.abc import Iterable, Iterator


def mark_last[Block](blocks: Iterable[Block]) -> Iterator[tuple[Block, bool]]:
    """Yield each block, none of which is None, and whether it is the last."""
    iterator = iter(blocks)
    block = next(iterator, None)
    while block is not None:
        next_block = next(iterator, None)
        yield block, next_block is None
        block = next_block
