"""Narrow formats are emulated on the CPU."""
