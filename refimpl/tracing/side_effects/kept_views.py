"""A view that the model stores is taken again of the real tensor, so it follows later writes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import OpOverload
from refimpl.tracing.recording.aliases import Aliases, Slot
from refimpl.tracing.recording.views import View

aten = torch.ops.aten


@dataclass(frozen=True)
class Retake:
    """Takes the base, and the arguments of the view, which may hold run-time sizes."""

    op: OpOverload
    index: int | None
    grad_enabled: bool
    is_data: bool

    @classmethod
    def of(cls, slot: Slot) -> "Retake":
        assert slot.view is not None
        return cls(slot.view.op, slot.view.index, slot.view.grad_enabled, slot.is_data)

    def __call__(self, values: Any) -> Tensor:
        base, args, kwargs = values
        if self.is_data:
            return base.data
        # The real base may have strides that allow no such view, and eager has then copied too.
        op = aten.reshape.default if self.op is aten.view.default else self.op
        is_tracked = self.grad_enabled and torch.is_grad_enabled()
        return View(op, args, kwargs, self.index, is_tracked).take(base)


def shared_memory(aliases: Aliases, stored: Iterable[Tensor]) -> dict[Slot, Tensor]:
    """A tensor for each root of the `stored` that outlives the call, or that several view."""
    slots = {aliases.slot(x): x for x in stored}
    counts, given = Counter(slot.root for slot in slots), aliases.given()
    known = slots | given
    return {
        root: known[root] if root in known else aliases.tensor(aliases.read(root))
        for root, count in counts.items()
        if count > 1 or root in given
    }
