"""Which dimensions of one kind of call have been seen to change, and which change together."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from refimpl.frontends.compiled.calls import ModelCall
from refimpl.tracing.inputs import has_attributes, kind_of_tensor

# A position in `ModelCall.shapes`, and a dimension there.
Place = tuple[int, int]
# By position and then by dimension, a `Dim` of `torch.export`.
Dims = dict[int, dict[int, Any]]
Undo = Callable[[], None]

_ITEM = re.compile(r"(?P<list>.*?)\[(?P<index>\d+)\](?P<part>.*)")


class Variation:
    """Sizes that have always changed by the same amount share a symbol, and so a capacity.

    With `starts_free`, each dimension of the arguments has its own from the start. So does each
    item of a ragged list, such as the boxes of each image, once one of them has changed, be it
    since the `earlier` kind of call: a model that sets itself up makes a new kind of its second.
    """

    def __init__(self, first: ModelCall, starts_free: bool, earlier: "Variation | None") -> None:
        self._first, self._of_items = _sizes(first), dict[tuple[str, int], int]()
        known = earlier._of_items if earlier else {}
        for items in _across_items(first, self._first):
            names = {x: (first.names()[x[0]], x[1]) for x in items}
            self._of_items |= {name: self._first[x] for x, name in names.items()}
            before = {x: known.get(name, self._first[x]) for x, name in names.items()}
            if _differ(items, self._first, before):
                self._first |= before
        of_model = len(first.watch.of_model.tensors)
        is_models = range(len(first.leaves), len(first.leaves) + of_model).__contains__
        self._free = {x for x in self._first if starts_free and not is_models(x[0])}
        self._histories: dict[Place, Hashable] = {place: place for place in self._free}
        self.ragged: set[Place] = set()
        self.fixed: set[Place] = set()

    def note(self, call: ModelCall) -> None:
        sizes = _sizes(call)
        changes = {x: size - self._first[x] for x, size in sizes.items()}
        for items in _across_items(call, sizes):
            if _differ(items, sizes, self._first) and any(map(changes.get, items)):
                for place in items.keys() - self.ragged:
                    self._histories[place] = self._histories.get(place), items[place]
                self.ragged.update(items)
        for place, change in changes.items():
            if change or place in self._histories:
                self._histories[place] = hash((self._histories.get(place), str(change)))

    def dims(self, call: ModelCall) -> Dims:
        """An argument's size of 1 stays static: it may broadcast, and decoders pass it."""
        sizes, given, free = _sizes(call), len(call.leaves), self._free | self.ragged
        dims: Dims = defaultdict(dict)
        for number, places in enumerate(self._together()):
            places = [x for x in places if sizes[x] != 1 or x in free or x[0] >= given]
            least, symbol = min(map(sizes.__getitem__, places), default=0), Dim(f"_size{number}")
            for position, dim in places:
                offset = sizes[position, dim] - least
                dims[position][dim] = symbol + offset if offset else symbol
        return dict(dims)

    def give_up(self, call: ModelCall) -> Undo | None:
        """Fixes the innermost of those that vary, since a batch's size is what ops least mind."""
        places = [(position, dim) for position, each in self.dims(call).items() for dim in each]
        innermost = {place for place in places if place[1] == max(dim for _, dim in places)}
        self.fixed |= innermost
        return partial(self.fixed.difference_update, innermost) if innermost else None

    def _together(self) -> Iterable[list[Place]]:
        groups = defaultdict(list)
        for place in sorted(self._histories.keys() - self.fixed):
            groups[self._histories[place]].append(place)
        return groups.values()


def _sizes(call: ModelCall) -> dict[Place, int]:
    """An argument that the state also holds varies as a part of the state."""
    leaves: list[Any] = [None if id(x) in call.watch.places else x for x in call.leaves]
    return {
        (position, dim): size
        for position, x in enumerate([*leaves, *call.watch.tensors])
        if call.shapes[position] is not None and _may_vary(x, position >= len(leaves))
        for dim, size in enumerate(x.shape)
    }


def _across_items(call: ModelCall, places: Iterable[Place]) -> Iterable[dict[Place, str]]:
    """The same dimension of each item of a list among the arguments, with that item's index."""
    found: dict[Hashable, dict[Place, str]] = defaultdict(dict)
    for position, dim in places:
        item = _ITEM.fullmatch(call.names()[position]) if position < len(call.leaves) else None
        if item:
            found[item["list"], item["part"], dim][position, dim] = item["index"]
    return found.values()


def _differ(items: Collection[Place], *calls: dict[Place, int]) -> bool:
    return any(len({sizes[x] for x in items}) > 1 for sizes in calls)


def _may_vary(x: object, is_held: bool) -> bool:
    if not isinstance(x, Tensor) or isinstance(x, nn.Parameter) or x.layout != torch.strided:
        return False
    return not is_held or (kind_of_tensor(x) is Tensor and not has_attributes(x))
