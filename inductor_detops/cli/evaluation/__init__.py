"""``detops eval``: the command, and one module for each of its inputs."""
