"""How a CPU run gets its memory."""

import ctypes
import os
import platform


def tune_allocator() -> None:
    """Settings for a process that only trains or evaluates, to be made before its first tensor.

    They hold for the whole process and cannot be undone, so the commands call this and the library never does.
    """
    # Stop glibc from handing freed tensors back to the kernel: fresh pages are ten times slower to touch. Tensors over
    # 32 MB still go back. Kept, their gaps are split by small blocks, and the heap grows at every step.
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 32 * 2**20)
        ctypes.CDLL(None).mallopt(m_trim_threshold, -1)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # large tensors get 2 MB pages, and 1/512 of the faults
    # oneDNN and torch each keep the kernels of the last 1,024 shapes, about 1 GB, and few of our shapes recur.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
