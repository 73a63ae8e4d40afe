"""Runs the program that `export_program.py` saved, at several live sizes. Imports no torch.

Usage: python examples/run_exported.py FILE
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np

# Importing Padded tells JAX about the types that the program returns.
from refimpl import CheckError, Padded


def main(path):
    program = jax.export.deserialize(bytearray(Path(path).read_bytes()))
    x = np.arange(32, dtype=np.float32).reshape(8, 4)
    for live in (8, 1, 0):
        (scores, best), effects = program.call(x, np.arange(8) < live)
        try:
            effects.check()
        except CheckError as error:
            print(json.dumps({"error": str(error)}))
        else:
            print(json.dumps({"scores": Padded.unpad(scores).tolist(), "best": int(best.indices)}))


if __name__ == "__main__":
    main(sys.argv[1])
