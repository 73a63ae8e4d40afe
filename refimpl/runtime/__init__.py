"""Walks a traced graph in JAX: capacities, size expressions, checks and control flow."""
