"""Sparse matrices as dense ops on their indices and values, and the refusal of nested tensors."""
