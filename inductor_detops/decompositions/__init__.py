"""Each op in plain ATen: its readable definition, its portable form and its path on devices without a kernel.

A function takes the arguments of its op's schema, already checked for shape and dtype. None branches on data while it
is traced, so box counts may be symbolic or unbacked. This package imports torch alone.
"""
