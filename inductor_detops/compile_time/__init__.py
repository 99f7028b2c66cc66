"""Shortening the wait for a first result, and showing what it is for."""
