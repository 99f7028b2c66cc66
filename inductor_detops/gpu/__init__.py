"""Which kernels a GPU gets under ``gpu_kernels="auto"``: those that pass their trial and are not known to be slow."""
