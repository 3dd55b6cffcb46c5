"""Numba decorators.

Numba notices a change only in a kernel's own file, so kernels call helpers of their own file alone.
"""

from numba import njit

kernel = njit(cache=True, nogil=True, error_model="numpy")
# Without Numba's runtime a helper cannot allocate, and in return passing it an array costs no atomic reference count.
helper = njit(_nrt=False, forceinline=True, error_model="numpy")
