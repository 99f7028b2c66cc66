"""Switching the package on: for one model, for one thread or for the process. Importing this imports no torch."""
