"""The back end for convolutions on a CPU: two passes, their internal ops, their lowerings and the kernels."""
