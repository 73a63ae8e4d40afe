"""Architectures whose configs have several parts: how each is shrunk, and what it is given."""
