"""Telling glibc what to do with the freed tensors of a CPU rank, unless the user has tuned it."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_REUSED_BYTES = 2**26  # enough for the gradient of a small encoder's embedding
_REUSED_BYTES_BEFORE_2_35 = 2**25  # the most that an older glibc takes
_SMALL_BYTES = 2**16
_blocks: list[None] = []  # of `returning_freed_memory` that are running


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None)
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    return libc if hasattr(libc, "malloc_trim") and not is_tuned else None


def keep_freed_memory() -> None:
    """Reuse freed blocks from now on, or each step would fault its gradients' pages in again."""
    if libc := _glibc():
        libc.malloc_trim(0)  # what the set-up has freed goes back to the system
        _reuse_large_blocks(libc)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        # Aligning a tensor leaves a scrap beside it. If those did not merge, each gap would be a little too small for
        # the next tensor of its size, and the heap would grow from step to step.
        libc.mallopt(_M_MXFAST, 0)


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """A block whose tensors do not grow the heap.

    A pass that keeps its graph and frees its tensors would leave a node between any two, and so gaps that no later
    tensor fits.
    """
    if _blocks or not (libc := _glibc()):
        yield
        return
    libc.mallopt(_M_MMAP_THRESHOLD, _SMALL_BYTES)
    _blocks.append(None)
    try:
        yield
    finally:
        _blocks.pop()
        _reuse_large_blocks(libc)


def _reuse_large_blocks(libc: ctypes.CDLL) -> None:
    if not libc.mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES):
        libc.mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES_BEFORE_2_35)
