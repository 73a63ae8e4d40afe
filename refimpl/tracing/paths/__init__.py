"""Takes a side wherever Python asks about a run-time value, and leaves a check of that side."""
