"""Engines are built and run in a child process."""
