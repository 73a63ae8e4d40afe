"""TPU tools that need no TPU: the offline compiler, and a time model read from its schedules."""
