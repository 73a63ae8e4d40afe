"""Whether two sets of named results differ by more than rounding."""

import torch

TOLERANCE = 1e-4
"""As a share of a tensor's largest element."""
_MASKED = 1e4  # Anything larger stands for minus infinity, and says nothing of the others' size.


def named_leaves(value, name, inside=()):
    """The tensors and plain values in `value`. An object, such as a cache, is opened."""
    if isinstance(value, torch.Tensor):
        return {name: value}
    if isinstance(value, dict):
        parts = value
    elif isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    elif hasattr(value, "__dict__") and not callable(value) and id(value) not in inside:
        parts = vars(value)
    else:
        is_plain = isinstance(value, bool | int | float | str | torch.dtype | None)
        return {name: value if is_plain else type(value)}
    leaves = {f"the type of {name}": type(value)}
    for key, part in parts.items():
        leaves |= named_leaves(part, f"{name}.{key}", (*inside, id(value)))
    return leaves


def first_difference(found, expected, nudged):
    """In words, or None. `nudged` is eager's result again, from weights a last bit away.

    That says how far rounding carries, as in a gradient that is zero in theory. It can excuse at
    most a hundredth of the tensor, or `TOLERANCE` of the largest of them all.
    """
    if odd := sorted(found.keys() ^ expected.keys()):
        return f"only {'eager' if odd[0] in expected else 'refimpl'} gives {odd[0]}"
    overall = max((_largest(x) for x in expected.values() if _is_rounded(x)), default=0)
    for name, theirs in expected.items():
        ours = found[name]
        if _kind(ours) != _kind(theirs):
            return f"{name} is {_kind(ours)}, and eager's is {_kind(theirs)}"
        if _is_rounded(theirs):
            size, again = _largest(theirs), nudged.get(name)
            noise = _largest(again - theirs) if _kind(again) == _kind(theirs) else 0
            allowed = TOLERANCE * size + min(10 * noise, max(size / 100, TOLERANCE * overall))
            if not torch.isclose(ours, theirs, rtol=1e-6, atol=allowed, equal_nan=True).all():
                error = (ours - theirs)[ours != theirs].abs().max()
                return f"{name} is off by {error:.1e}, in values of up to {size:.1e}"
        elif torch.is_tensor(theirs) and not torch.equal(ours, theirs):
            return f"{name} differs in {(ours != theirs).sum()} of {theirs.numel()} elements"
    return None


def _kind(value):
    return f"{value.dtype}{list(value.shape)}" if torch.is_tensor(value) else repr(value)


def _is_rounded(value):
    return torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())


def _largest(x):
    sizes = x.abs().double()
    sizes = sizes[sizes < _MASKED] if sizes.nan_to_num(0).gt(_MASKED).any() else sizes.nan_to_num(0)
    return sizes.max().item() if sizes.numel() else 0.0
