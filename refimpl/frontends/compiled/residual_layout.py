"""What a recorded call differentiates, and what it saves beside its residuals."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from torch.export.graph_signature import InputKind

from refimpl.frontends.compiled.lookups import Lookup, Lookups
from refimpl.frontends.compiled.reach import GradientReach
from refimpl.frontends.lowered import Lowered

# To let go of an input of fewer bytes isn't worth the time.
_LARGE = 2**18


class ResidualLayout(NamedTuple):
    """What is differentiated for some wanted operands: the `dense` ones, and then the `lookups`.

    A call saves its residuals, then each lookup's indices and their sizes, and then the operands
    that running it again would need and that are `lost`: those that it overwrites, and the seed,
    which counts as the last. The other operands are `parameters`, `inputs` or `buffers`: state
    whose values a later call may replace, and leave its version as it is.
    """

    dense: tuple[int, ...]
    lookups: list[Lookup]
    lost: list[int]
    parameters: list[int]
    inputs: list[int]
    buffers: list[int]

    @classmethod
    def of(
        cls, lowered: Lowered, reach: GradientReach, lookups: Lookups, wanted: Sequence[int]
    ) -> "ResidualLayout":
        direct = lookups.direct(wanted)
        tables = {lookup.table for lookup in direct}
        lost = [i for i in lowered.mutated if i in reach.needed]
        lost += [len(lowered.placeholders)] * lowered.program.is_random
        layout = cls(tuple(i for i in wanted if i not in tables), direct, lost, [], [], [])
        for position, spec in enumerate(lowered.specs):
            if position in lowered.mutated:
                continue
            if spec.target is None:
                layout.inputs.append(position)
            elif spec.kind is InputKind.PARAMETER or position in wanted:
                layout.parameters.append(position)
            else:
                layout.buffers.append(position)
        return layout

    def copies(
        self, buffers: Sequence[object], saved: Sequence[jax.Array]
    ) -> list[tuple[int, int]]:
        """Each large input whose buffer is among the residuals, and its place there."""
        places = {id(x): i for i, x in enumerate(saved) if x.nbytes >= _LARGE}
        return [(i, places[id(buffers[i])]) for i in self.inputs if id(buffers[i]) in places]

    def parts(
        self, saved: Sequence[jax.Array]
    ) -> tuple[Sequence[jax.Array], Sequence[jax.Array], Sequence[jax.Array]]:
        end = len(saved) - len(self.lost)
        middle = end - 2 * len(self.lookups)
        return saved[:middle], saved[middle:end], saved[end:]
