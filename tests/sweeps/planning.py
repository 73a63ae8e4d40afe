"""Plans each resizable OpInfo op as if it were large, and checks it against eager.

Lists the ops whose work doesn't fall with the live size, by the reason.
"""

import sys
from collections import defaultdict
from unittest import mock

from refimpl.planning.machines import tuned
from refimpl.runtime import program
from refimpl.tracing.origin import origin_of
from tests.sweeps import lowering, runner
from tests.sweeps.known_failures import passes_gate
from tests.sweeps.opinfo_cases import OPS, resized_cases

# No work is too little, and two rows are enough to divide.
AS_IF_LARGE = {"least_work": 0, "step": 0, "tiles": (2, 1), "overhead": 1}
AS_IF_LARGE |= {"bucket_step": 1, "bucket_budget": 0}
LEFT = "at full capacity, as "


def check(name):
    reasons, planned = set(), program.planned

    def noting(*args):
        graph = planned(*args)
        for node in graph.nodes:
            placement = node.meta.get("placement", "")
            # The sweep's own selection of the op's operands isn't the op's work.
            if placement.startswith(LEFT) and origin_of(node).op not in ("index", "nonzero"):
                reasons.add(placement.removeprefix(LEFT))
        return graph

    with tuned(**AS_IF_LARGE), mock.patch.object(program, "planned", noting):
        result = lowering.worst(name, resized_cases(name), lowering.unbacked_outcomes)
    return result | {"reasons": sorted(reasons)}


def main(arguments=None):
    options = runner.argument_parser(__doc__).parse_args(arguments)
    lowering.compile_quickly()
    results = runner.sweep(check, OPS, options, "build/sweeps/planned.jsonl")
    left = defaultdict(list)
    for name, result in results.items():
        for reason in result.get("reasons", ()):
            left[reason].append(name)
    for reason, names in left.items():
        print(f"{len(names)} ops keep work {LEFT}{reason}:\n  {' '.join(sorted(names))}")
    lowering.report("planned", results)
    return 0 if passes_gate("unbacked", results) else 1


if __name__ == "__main__":
    sys.exit(main())
