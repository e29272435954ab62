"""Triton kernels. Nothing here is imported until a tensor on a GPU needs it."""
