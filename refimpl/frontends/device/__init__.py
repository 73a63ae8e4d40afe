"""Device tensors: torch tensors whose values live in JAX's arrays.

Each has real host storage, which costs nothing until it is touched, so views and aliases are
torch's own business. `memory` says where a storage's values are now, `values` holds them on the
device, `views` reads and writes part of them there, and `dispatch` decides where an eager op runs.
"""
