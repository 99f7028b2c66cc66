"""The kernels, in files of their own language. They know nothing of Inductor."""
