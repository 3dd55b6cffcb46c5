"""Tunes how a process that jori owns frees its memory. A user's own process, such as a notebook's, is left alone."""

import ctypes
import gc
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # options of glibc's mallopt


def collect_garbage_less_often() -> None:
    gc.set_threshold(100_000)  # by default, the collector keeps walking the million objects that the imports make


@cache
def tune_worker() -> None:
    """Each shard needs the same buffers as the last, and the kernel would zero their pages afresh every time."""
    collect_garbage_less_often()
    _set_malloc_options({_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 256 << 20})


def keep_freed_memory() -> None:
    """For a model on a CPU, whose large tensors would each go back to the kernel."""
    _set_malloc_options({_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1})


def _set_malloc_options(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
