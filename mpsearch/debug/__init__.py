"""Minimal failing subgraphs, and model summaries."""
