"""Finds the scales of Q/DQ pairs from samples that stream past."""
