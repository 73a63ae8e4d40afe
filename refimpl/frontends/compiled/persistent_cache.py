"""Keeps an executable's lowered programs for later processes, by `jax.export`.

The process that lowers a program runs its stored form too, so that XLA is given the same module
each time, and finds it in its own cache.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
from jax import export
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params
from torch.fx import Node

from refimpl import errors
from refimpl.frontends.compiled import persistent_key
from refimpl.frontends.compiled.cache_folder import CacheFile, CacheFolder
from refimpl.frontends.compiled.fingerprint import fingerprint
from refimpl.frontends.compiled.report import (
    CacheRecord,
    Constant,
    ForwardOutputs,
    JitResult,
    Report,
)
from refimpl.frontends.lowered import Lowered, logger
from refimpl.padded import Padded
from refimpl.runtime.bounds import Bounds
from refimpl.runtime.checks import Check
from refimpl.runtime.jaxprs import Atom
from refimpl.runtime.program import all_nodes
from refimpl.tracing.origin import as_traced

Grow = Callable[[str, Node, int | None], int]

# JAX doesn't promise that its next release has each custom call, but the release is in the key.
_ANY_CUSTOM_CALL = [export.DisabledSafetyCheck.custom_call("ALL")]


class PersistentCache:
    """Its methods are for a function that `jit` is tracing.

    A forward program's key includes the capacities that grew. So that those can be worked out with
    no walk, the sizes that have one are listed in an item of their own.
    """

    def __init__(self, lowered: Lowered, bounds: Bounds) -> None:
        self._lowered, self._bounds = lowered, bounds

    def forward(
        self, lowering: Callable[[Grow], Any], grow: Grow, roles: Any, *operands: Any
    ) -> ForwardOutputs:
        """`lowering(grow)(*operands)`, which gives results, status, report and residuals."""
        folder = CacheFolder.in_use()
        if not (
            folder and _is_on_the_default_device(operands) and (key := self._key(roles, operands))
        ):
            return lowering(grow)(*operands)
        listed, arrays = folder.get(key), jax.tree.leaves(operands)
        sites = listed.notes if listed else []
        capacities = {site: grow(site, self._nodes[node], dim) for site, node, dim in sites}
        if file := listed and folder.get(own := persistent_key.digest(key, capacities)):
            logger.info("loading the lowered program")
            checks = [self._check(*each) for each in file.notes["checks"]]
            record = CacheRecord(own, capacities, file.notes["outline"])
            report = Report(checks, tuple(file.notes["reads"]), record=record)
            report.copies, report.fits_blocks = file.notes["copies"], file.notes["fits_blocks"]
            return _outputs(file.notes, report, _call(file, arrays))

        asked: dict[str, tuple[Node, int | None]] = {}
        capacities = {}

        def noting(site: str, node: Node, dim: int | None) -> int:
            asked[site], capacities[site] = (node, dim), grow(site, node, dim)
            return capacities[site]

        flat = _Flat(lowering(noting), operands)
        results, status, report, saved = flat.shapes
        if (program := flat.serialised()) is None:
            return flat.call(arrays)
        places = {node: place for place, node in enumerate(self._nodes)}
        notes = {
            "checks": [
                (places[as_traced(x.node)], x.what, x.way_out, x.error.__name__, x.site)
                for x in report.checks
            ],
            "reads": report.reads,
            "copies": report.copies,
            "fits_blocks": report.fits_blocks,
            "results": list(map(_form, results)),
            "has_status": status is not None,
            "outline": "" if saved is None else outline(flat.jaxpr),
        }
        report.record = CacheRecord(
            persistent_key.digest(key, capacities), capacities, notes["outline"]
        )
        folder.put(report.record.key, file := CacheFile(notes, program))
        folder.put(
            key, CacheFile([(site, places[node], dim) for site, (node, dim) in asked.items()])
        )
        return _outputs(notes, report, _call(file, arrays))

    def backward(
        self, function: Callable[..., Any], report: Report, *operands: Any
    ) -> list[jax.Array]:
        """`function(*operands)`, which gives a list of arrays."""
        folder = CacheFolder.in_use()
        if not (folder and report.record and _is_on_the_default_device(operands)):
            return function(*operands)
        key = persistent_key.digest(
            report.record, persistent_key.surroundings(), _described(operands)
        )
        arrays = jax.tree.leaves(operands)
        if file := folder.get(key):
            logger.info("loading the lowered backward pass")
        elif program := (flat := _Flat(function, operands)).serialised():
            folder.put(key, file := CacheFile(None, program))
        else:
            return flat.call(arrays)
        return _call(file, arrays)

    def _key(self, roles: Any, operands: object) -> str | None:
        if ops := persistent_key.lowered_by_user({node.target for node in self._nodes}):
            logger.info("the lowered program is not stored: %s has a user's lowering", ops[0])
            return None
        options = self._lowered.program.options, self._bounds.given, self._bounds.memory_limit
        given = roles, _described(operands)
        return persistent_key.digest(self._graph, options, given, persistent_key.surroundings())

    @cached_property
    def _nodes(self) -> list[Node]:
        return list(all_nodes(self._lowered.program.module))

    @cached_property
    def _graph(self) -> str:
        """A site is named after its node, and sympy orders terms by their symbols' names."""
        exported = self._lowered.exported
        names = [node.name for node in self._nodes], list(exported.range_constraints)
        return persistent_key.digest(fingerprint(exported), names)

    def _check(self, node: int, what: str, way_out: str, error: str, site: str | None) -> Check:
        return Check(self._nodes[node], what, way_out, getattr(errors, error), site)


def reject_if_lowered_otherwise(record: CacheRecord, jaxpr: Jaxpr) -> None:
    """A backward pass that is lowered now must find the residuals where it expects them."""
    if outline(jaxpr) != record.outline:
        if folder := CacheFolder.in_use():
            folder.discard(record.key)
        raise errors.RefimplError(
            "the forward pass came from JAX's persistent cache, and the model now lowers "
            "differently, so its backward pass can't be made\n"
            "That entry has been removed: compile the model again."
        )


def outline(jaxpr: Jaxpr) -> str:
    """A digest of which primitive makes each value, and from which others."""
    known: dict[Jaxpr, str] = {}

    def of(jaxpr: Jaxpr) -> str:
        if jaxpr not in known:
            made = (x for equation in jaxpr.eqns for x in equation.outvars)
            places = {x: i for i, x in enumerate((*jaxpr.constvars, *jaxpr.invars, *made))}

            def read(atoms: Sequence[Atom]) -> list[object]:
                return [str(x.val) if isinstance(x, Literal) else places[x] for x in atoms]

            steps = [
                (x.primitive.name, read(x.invars), list(map(of, jaxprs_in_params(x.params))))
                for x in jaxpr.eqns
            ]
            known[jaxpr] = persistent_key.digest(steps, read(jaxpr.outvars))
        return known[jaxpr]

    return of(jaxpr)


class _Flat:
    """A function, traced once, with arrays alone for its operands and its results."""

    def __init__(self, function: Callable[..., Any], operands: Any) -> None:
        leaves, structure = jax.tree.flatten(operands)

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            outputs = function(*jax.tree.unflatten(structure, arrays))
            self.shapes = jax.tree.map(jax.typeof, outputs)
            return jax.tree.leaves(outputs)

        self._jitted = jax.jit(flat)
        self._operands = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
        self.jaxpr = self._jitted.trace(*self._operands).jaxpr.jaxpr

    def call(self, arrays: Sequence[jax.Array]) -> Any:
        results = self._jitted(*arrays)
        return jax.tree.unflatten(jax.tree.structure(self.shapes), results)

    def serialised(self) -> bytes | None:
        """None for a program that calls back into Python."""
        try:
            exported = export.export(self._jitted, disabled_checks=_ANY_CUSTOM_CALL)
            return bytes(exported(*self._operands).serialize())
        except NotImplementedError as error:
            logger.info("the lowered program is not stored: %s", error)
            return None


def _call(file: CacheFile, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    return export.deserialize(bytearray(file.program)).call(*arrays)


def _is_on_the_default_device(operands: object) -> bool:
    """An exported program fixes its platform and its shardings, which a trace doesn't know yet."""
    chosen = jax.config.values["jax_default_device"] or jax.default_backend()
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands)]
    return getattr(chosen, "platform", chosen) == jax.default_backend() and all(
        mesh.empty for mesh in (jax.sharding.get_abstract_mesh(), *meshes)
    )


def _described(operands: object) -> object:
    leaves, structure = jax.tree.flatten(operands)
    return str(structure), [(x.shape, x.dtype.name) for x in leaves]


def _form(result: JitResult) -> dict[str, object]:
    if isinstance(result, Padded):
        return {"sizes": result.tree_flatten()[1]}
    return {"constant": result.value} if isinstance(result, Constant) else {}


def _outputs(notes: Any, report: Report, arrays: Sequence[jax.Array]) -> Any:
    rest = iter(arrays)

    def result(form: dict[str, Any]) -> JitResult:
        if "sizes" in form:
            leaves = [next(rest), *(next(rest) for size in form["sizes"] if size is None)]
            return Padded.tree_unflatten(form["sizes"], leaves)
        return Constant(form["constant"]) if form else next(rest)

    results = list(map(result, notes["results"]))
    return results, next(rest) if notes["has_status"] else None, report, list(rest)
