"""Keeps this process cheap to fork. The tests fork it thousands of times, with PyTorch imported."""

import ctypes
import gc
import resource
from pathlib import Path

HUGE_PAGE = 2 << 20
MADV_COLLAPSE = 25
# Fewer page faults than this mean that the process has neither forked nor imported much.
MANY_FAULTS = 2000

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
_faults_at_last_tidying = 0


def tidy_heap():
    """Call it between tests, when no loader is alive. It does nothing if the heap has hardly changed."""
    global _faults_at_last_tidying
    if _page_faults() < _faults_at_last_tidying + MANY_FAULTS:
        return
    # A later collection would write to every page of what survives this one, which is mostly libraries.
    gc.collect()
    gc.freeze()
    use_huge_pages()
    _faults_at_last_tidying = _page_faults()


def _page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def use_huge_pages():
    """A fork copies an entry for each page, and the child's exit removes it, which takes most of their time.

    Writes after a fork split the huge pages again. Before Linux 6.1, the call fails and changes nothing.
    """
    for line in Path("/proc/self/maps").read_text().splitlines():
        is_heap = " rw-p " in line and line.endswith((" 0 ", "[heap]"))
        if is_heap:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if end - start >= HUGE_PAGE:
                _madvise(start, end - start, MADV_COLLAPSE)
