"""Samples and their shapes."""
