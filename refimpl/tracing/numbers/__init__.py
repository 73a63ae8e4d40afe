"""Makes run-time numbers behave as Python's do, so that no symbol passes for a value."""
