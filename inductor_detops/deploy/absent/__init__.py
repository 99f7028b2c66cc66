"""Takes the work for slots that have no image out of a program that was traced with all of them."""

from .shrinking import skip_absent

__all__ = ["skip_absent"]
