"""Runs a model on torchax, in a process of its own: importing it changes torch for good.

`python -m bench.torchax_rival install` puts torchax in a folder that only that process imports
from. It uses this environment's torch, jax and transformers, so both sides have the same XLA.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

FOLDER = Path(os.environ.get("REFIMPL_TORCHAX", Path(tempfile.gettempdir(), "refimpl-torchax")))


def is_installed():
    return (FOLDER / "torchax").is_dir()


@contextmanager
def running(name):
    """Gives a function that has torchax run the model once. Its result has been checked."""
    command = [sys.executable, "-m", "bench.torchax_rival", "serve", name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **pipes) as child:

        def call():
            print(file=child.stdin, flush=True)
            if child.stdout.readline() != "done\n":
                raise RuntimeError(f"torchax couldn't run {name}: its error is on stderr")

        yield call


def _install():
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade"]
    subprocess.run([*pip, "--target", FOLDER, "torchax==0.0.13"], check=True)


def _import_torchax():
    """Its tables name overloads for named tensors, which torch 2.13 removed and no model uses."""
    from torch._ops import OpOverloadPacket

    find = OpOverloadPacket.__getattr__

    def find_or_default(packet, overload):
        is_removed = "name" in overload.lower() and not overload.startswith("_")
        return find(packet, packet.overloads()[0] if is_removed else overload)

    sys.path.append(str(FOLDER))
    with mock.patch.object(OpOverloadPacket, "__getattr__", find_or_default):
        import torchax

        torchax.default_env()
    return torchax


def _serve(name):
    import jax
    import numpy as np
    import torch

    from bench.pretrained import check, load

    model, inputs = load(name)
    expected = model(**inputs)[0]
    torchax = _import_torchax()
    weights, function = torchax.extract_jax(model)
    # In its favour, the inputs are on the device already, and only the first output is made.
    arrays = {key: jax.numpy.asarray(value.numpy()) for key, value in inputs.items()}
    run = jax.jit(lambda weights, arrays: function(weights, (), arrays)[0])
    check(torch.from_numpy(np.array(run(weights, arrays))), expected)
    for _ in sys.stdin:
        run(weights, arrays).block_until_ready()
        print("done", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["install"]:
            _install()
        case ["serve", name]:
            _serve(name)
        case _:
            sys.exit("usage: python -m bench.torchax_rival install")
