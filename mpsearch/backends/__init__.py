"""Building, running and timing candidates."""
