"""Files, the clock and users' Python code."""
