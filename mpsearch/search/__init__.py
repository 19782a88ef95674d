"""The proposals, the trial loop and the choice."""
