"""Turns ops into a functional graph, and what is learnt about sizes into its checks."""
