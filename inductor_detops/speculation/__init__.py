"""Branches on data in one graph: trace the usual side, check the guess in the graph, and run in eager if it fails."""
