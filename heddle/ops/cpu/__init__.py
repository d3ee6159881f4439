"""Numba kernels. They trust their arguments: the callers in `heddle.ops` check them first."""
