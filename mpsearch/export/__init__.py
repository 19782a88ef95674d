"""Results for people and other tools: CSV, trtexec arguments, the report."""
