"""Stress cases, the check of a winner, and the bounds behind its status."""
