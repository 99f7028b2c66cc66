"""Graph passes, one a file. ``activation/inductor_hooks.py`` gives their order."""
