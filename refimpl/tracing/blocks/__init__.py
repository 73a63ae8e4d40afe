"""Merges a block that may be skipped, or a loop of run-time length, into one path.

This only saves compilations. Whatever can't be shown to be safe is left to `paths/`, which is
right by itself and imports nothing from here.
"""
