"""Similarity of a candidate's outputs to the reference: at most 1, and that of the worst output."""

from mpsearch.similarity.comparer import Comparer
from mpsearch.similarity.metrics import DEFAULT_FLOORS

__all__ = ["DEFAULT_FLOORS", "Comparer"]
