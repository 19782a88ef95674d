"""A module per job: the Python API behind each command."""
