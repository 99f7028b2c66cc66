"""The back end for dense convolutions on a CPU: two passes, two internal ops, their lowerings and the kernels."""
