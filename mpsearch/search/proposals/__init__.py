"""Each module is one strategy that proposes candidates."""
