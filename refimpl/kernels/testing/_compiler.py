"""Compiles JAX programs with the real TPU compiler, on a machine with no TPU.

libtpu is kept off the import path and loaded only in a child process, which takes seconds to
start: give `compile_for_tpu` many programs at once.
"""

import os
import pickle
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental.pallas import tpu as pltpu

LIBTPU = Path(sys.prefix) / "libtpu" / "libtpu" / "libtpu.so"
LIBTPU_VERSION = "0.0.42.1"  # Whose dumps the time model reads.
NO_COMPILER = (
    "the TPU compiler is not installed: in a clone, `make tpu-compiler` installs it, and elsewhere "
    f"`pip install --no-deps --target {shlex.quote(str(LIBTPU.parents[1]))} "
    f"libtpu=={LIBTPU_VERSION}`"
)
# The chips whose time can be modelled.
CHIPS = ("v5e", "v6e")
# The chips that a program can be lowered for, and JAX's name for each.
DEVICE_KINDS = {
    "v2": "TPU v2",
    "v3": "TPU v3",
    "v4i": "TPU v4 lite",
    "v4": "TPU v4",
    "v5e": "TPU v5 lite",
    "v5p": "TPU v5",
    "v6e": "TPU v6 lite",
    "7": "TPU7",
    "7x": "TPU7x",
    "8i": "TPU8i",
}
# The chips that a program can be compiled for, and a slice of four of each.
_TOPOLOGIES = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "7x": "tpu7x:2x2x1",
}

# With all of these, libtpu looks for no cloud metadata server and opens no connection.
_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_LIBRARY_PATH": str(LIBTPU),
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Program:
    """A serialised `jax.export` program for "tpu". One for four devices gets a 2x2 slice."""

    serialized: bytes = field(repr=False)
    chip: str = "v5e"


@dataclass(frozen=True)
class Compiled:
    """The optimised HLO, or else why there is none."""

    text: str = field(default="", repr=False)
    error: str | None = None
    temporary_bytes: int = 0
    # The VLIW schedule of each kernel and fusion, by its name in `text`, if they were asked for.
    schedules: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def kernels(self) -> list[str]:
        """The `name=` of each Pallas kernel in the program."""
        calls = (line for line in self.text.splitlines() if '"tpu_custom_call"' in line)
        found = (re.search(r'op_name="[^"]*?(\w+)\)*/pallas_call', line) for line in calls)
        return [match[1] for match in found if match]


def program(function: Callable[..., Any], *args: Any, chip: str | None = None) -> Program:
    """Exports `function(*args)`. Arguments are pytrees of arrays or of `jax.ShapeDtypeStruct`.

    Kernels choose their blocks for `chip`. With none they choose as in any export from this
    machine, and the program is compiled for a v5e.

    To compile for a slice, give them shardings over a mesh of four devices, abstract or virtual.
    """
    leaves, structure = jax.tree.flatten(args)

    # Flat on both sides, because only registered pytree types can be serialised.
    def flat(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    with nullcontext() if chip is None else targeting(chip):
        exported = jax.export.export(jax.jit(flat), platforms=["tpu"])(*leaves)
    return Program(bytes(exported.serialize()), chip or "v5e")


def targeting(chip: str) -> AbstractContextManager[object]:
    """A context in which the kernels choose their blocks as they would on this chip."""
    if chip not in DEVICE_KINDS:
        raise ValueError(f"chip must be one of {tuple(DEVICE_KINDS)}, but is {chip!r}")
    cores = 2 if pltpu.ChipVersion(chip).supports_megacore else 1
    device = jax.sharding.AbstractDevice(DEVICE_KINDS[chip], num_cores=cores, platform="tpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def skips_compiling() -> bool:
    """Whether to skip a check that needs the compiler. Where it is required, the check fails."""
    return not LIBTPU.exists() and os.environ.get("REFIMPL_REQUIRE_TPU_COMPILER") != "1"


def compile_for_tpu(
    programs: Mapping[Key, Program], *, schedules: bool = False, timeout: float = 600
) -> dict[Key, Compiled]:
    """Compiles each program for its chip. One that crashes or hangs the compiler ends the batch."""
    for each in programs.values():
        if each.chip not in _TOPOLOGIES:
            raise ValueError(f"the compiler takes {tuple(_TOPOLOGIES)}, but not {each.chip!r}")
    if not LIBTPU.exists():
        raise FileNotFoundError(NO_COMPILER)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jobs = [(each.serialized, _TOPOLOGIES[each.chip]) for each in programs.values()]
        (folder / "jobs").write_bytes(pickle.dumps(jobs))
        dump = (
            f"--xla_jf_dump_to={folder / 'dump'} --xla_jf_dump_llo_text=true "
            "--xla_jf_dump_llo_pass_label_regex=final"
        )
        try:
            child = subprocess.run(
                [sys.executable, "-P", Path(__file__).with_name("_child.py"), folder],
                env={**os.environ, **_OFFLINE, "LIBTPU_INIT_ARGS": dump if schedules else ""},
                capture_output=True,
                text=True,
                timeout=timeout,
                check=False,
            )
            stopped = f"the compiler exited with status {child.returncode}:\n{child.stderr[-3000:]}"
        except subprocess.TimeoutExpired:
            stopped = f"the compiler did not finish in {timeout} seconds"
        results = {key: folder / f"{index}.result" for index, key in enumerate(programs)}
        return {
            key: Compiled(**pickle.loads(path.read_bytes()))
            if path.exists()
            else Compiled(error=stopped)
            for key, path in results.items()
        }
