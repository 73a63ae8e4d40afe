"""The process that loads libtpu. Only `compile_for_tpu` starts it, with the variables it needs."""

import pickle
import re
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def compile_exported(serialized: bytes, topology: str) -> dict[str, Any]:
    exported = jax.export.deserialize(bytearray(serialized))
    chips = topologies.get_topology_desc(topology, "tpu").devices
    devices: np.ndarray = np.array(chips[: exported.nr_devices])
    meshes = [aval.sharding.mesh for aval in exported.in_avals if not aval.sharding.mesh.empty]
    mesh = Mesh(devices, ("devices",))
    if meshes:
        shape, names, types = meshes[0].axis_sizes, meshes[0].axis_names, meshes[0].axis_types
        mesh = Mesh(devices.reshape(shape), names, axis_types=types)
    replicated = NamedSharding(mesh, PartitionSpec())
    leaves = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding or replicated)
        for aval, sharding in zip(exported.in_avals, exported.in_shardings_jax(mesh), strict=True)
    ]
    args, kwargs = jax.tree.unflatten(exported.in_tree, leaves)
    with jax.enable_x64(True):  # So that 64-bit arguments stay as they were exported.
        compiled = jax.jit(exported.call, keep_unused=True).lower(*args, **kwargs).compile()
    memory: Any = compiled.memory_analysis()
    return {"text": compiled.as_text(), "temporary_bytes": memory.temp_size_in_bytes}


def take_schedules(dump: Path) -> dict[str, str]:
    schedules = {}
    for path in sorted(dump.glob("*.txt")):
        if match := re.fullmatch(r"\d+-(.+)-\d+-final_bundles\.txt", path.name):
            schedules[match[1]] = path.read_text()
        path.unlink()
    return schedules


def main(folder: Path) -> None:
    for index, job in enumerate(pickle.loads((folder / "jobs").read_bytes())):
        try:
            result = compile_exported(*job)
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        result["schedules"] = take_schedules(folder / "dump")
        (folder / f"{index}.result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
