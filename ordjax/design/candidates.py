"""The candidates of a scan, read from their source a block of columns at a time."""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from ordjax.backend import resources
from ordjax.design.frames import Frame
from ordjax.design.matrix import Matrix, check_shape
from ordjax.errors import DataError

_ROLE = "candidates"


def read_candidates(frame: Frame, source: Any) -> tuple[int | None, Iterator[Matrix]]:
    """Their number, if it is known, and their blocks.

    Only the calling thread reads, and it asks for a block when it has finished with the last.
    """
    if isinstance(source, Iterator):
        return None, _numbered(frame, source)
    in_memory = isinstance(source, np.ndarray) and _mapping_of(source) is None
    if in_memory or hasattr(source, "columns") or not hasattr(source, "shape"):
        matrix = Matrix(frame, source, _ROLE)
        return len(matrix.index), iter([matrix])
    check_shape(frame, tuple(source.shape), _ROLE)
    source = source.tocsc() if scipy.sparse.issparse(source) else source
    if not hasattr(source, "__getitem__"):
        raise DataError(
            f"A {type(source).__name__} cannot be sliced. Pass an iterator of blocks of columns."
        )
    count, width = source.shape[1], _width(source)
    spans = (slice(first, min(first + width, count)) for first in range(0, count, width))
    return count, _numbered(frame, (_read(source, span) for span in spans), whole=True)


def _numbered(frame: Frame, blocks: Iterator[Any], whole: bool = False) -> Iterator[Matrix]:
    """A user's block may itself be sparse or lazy. One that has been read is `whole`."""
    first = 0
    for block in blocks:
        for matrix in [Matrix(frame, block, _ROLE)] if whole else read_candidates(frame, block)[1]:
            if matrix.table is None:
                matrix = Matrix(frame, matrix.values, _ROLE, first)
            first += len(matrix.index)
            yield matrix
    if not first:
        raise DataError("There are no candidates: the iterator is empty, or has been used up.")


def _width(source: Any) -> int:
    """The columns of a block: whole chunks of a chunked store, lest one be unpacked many times."""
    column = source.shape[0] * getattr(getattr(source, "dtype", None), "itemsize", 8)
    width = max(1, int(resources.memory() / 16 / column))
    chunk = (getattr(source, "chunks", None) or [1])[-1]
    chunk = min(int(np.max(chunk)), 4 * width)
    return max(width - width % chunk, chunk)


def _read(source: Any, span: slice) -> np.ndarray:
    block = source[:, span]
    if scipy.sparse.issparse(block):
        return block.toarray()
    if (mapping := _mapping_of(block)) is None:
        return block if np.ma.isMaskedArray(block) else np.asarray(block)
    # Pages that have been read count as the process's memory until it lets them go.
    copy, axis = np.empty_like(block, subok=False), np.argmax(np.abs(block.strides))
    step = max(1, int(resources.memory() / 16) // max(abs(block.strides[axis]), 1))
    for first in range(0, block.shape[axis], step):
        copy.swapaxes(0, axis)[first : first + step] = block.swapaxes(0, axis)[first : first + step]
        mapping.madvise(mmap.MADV_DONTNEED)
    return copy


def _mapping_of(array: Any) -> mmap.mmap | None:
    """Of a memory map whose pages can be read again: not one whose edits are only in memory."""
    if not (isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED")):
        return None
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None
