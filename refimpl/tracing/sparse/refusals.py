"""Says what to write in place of a nested tensor, or of a sparse op that has no dense form here."""

from functools import cache

import torch

from refimpl._torch_compat import Kwargs, OpOverload
from refimpl.errors import TraceError

VALUES_AND_OFFSETS = """\
Use its values and offsets instead: pass x.values() and x.offsets(), or join the parts with
torch.cat. Row-wise layers take the values as they are. To sum each sequence:
  owner = torch.repeat_interleave(offsets.diff(), output_size=values.shape[0])
  sums = values.new_zeros(offsets.shape[0] - 1, *values.shape[1:]).index_add(0, owner, values)"""

INDICES_AND_VALUES = (
    "A matrix from torch.sparse_coo_tensor, sparse_csr_tensor or to_sparse can be converted, "
    "transposed and multiplied with a dense one. Write anything else on its indices and values."
)


def nested(subject: str) -> tuple[str, str]:
    return f"{subject} a nested tensor, which a graph can't hold", VALUES_AND_OFFSETS


def sparse(op: str) -> tuple[str, str]:
    return f"{op} can't be traced with this sparse tensor", INDICES_AND_VALUES


def reject_unless_dense(name: str, argument: torch.Tensor) -> None:
    if argument.is_nested:
        raise TraceError("\n".join(nested(f"{name} is")))
    if argument.is_quantized:
        raise TraceError(f"{name} is quantized. Pass a plain tensor.")
    if argument.layout is not torch.strided:
        raise TraceError(
            f"{name} is sparse, and the inputs of a graph are dense. Pass its indices and values, "
            "and build it inside with torch.sparse_coo_tensor; or use refimpl.compile."
        )


def of_op(op: OpOverload, kwargs: Kwargs) -> tuple[str, str] | None:
    """The cause and the way out, for an op that makes such a tensor of dense ones."""
    name = op.overloadpacket.__name__
    if _is_named(op, "nested_tensor") or _is_named(op, "nested_view"):
        return nested(f"{name} makes")
    if _is_named(op, "sparse") or kwargs.get("layout") not in (None, torch.strided):
        return sparse(name)
    return None


@cache
def _is_named(op: OpOverload, word: str) -> bool:
    name = op.overloadpacket.__name__
    return op.namespace == "aten" and word in name and not name.endswith("left_aligned")
