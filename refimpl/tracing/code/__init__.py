"""Reads the model's own Python as it runs: its frames, its bytecode and its handlers."""
