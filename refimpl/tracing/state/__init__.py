"""The one model of Python state: what a model can reach, and how it uses that."""
