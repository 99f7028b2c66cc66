"""Which kernels a GPU gets under ``gpu_kernels="auto"``: the trial of each, and the record of its result."""
