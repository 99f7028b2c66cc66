"""Why a model does not compile to one graph, what that costs, and how to fix it."""

from .explaining import explain, explain_inputs
from .report import Report

__all__ = ["Report", "explain", "explain_inputs"]
