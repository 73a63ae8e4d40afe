"""Checks path tracing without JAX: each path's program runs in torch."""

import copy
from functools import partial
from types import SimpleNamespace

import torch

from refimpl.tracing import capture
from refimpl.tracing.driving import trace_path
from refimpl.tracing.paths.decisions import BranchProfile, decision_checked_by


class OtherPath(Exception):
    pass


class Runner(torch.fx.Interpreter):
    def run_node(self, node):
        if decision_checked_by(node) is not None and not self.env[node.args[0]]:
            raise OtherPath
        if node.target is torch.ops.higher_order.cond:
            (holds, ran, skipped, operands), _ = self.fetch_args_kwargs_from_env(node)
            return Runner(ran if holds else skipped).run(*operands)
        return super().run_node(node)


@torch.no_grad()
def run(path, args):
    """The outputs of a path, or OtherPath. The model's state is left as it was."""
    program = path.capture.program
    stored = {**program.state_dict, **program.constants}
    state = [stored[spec.target] for spec in program.graph_signature.input_specs if spec.target]
    results = Runner(program.graph_module).run(*state, *args)
    spec = program.call_spec.out_spec
    return spec.unflatten(results[len(results) - spec.num_leaves :])


def paths_needed(function, calls):
    """Traces a path for each call that no earlier path takes, and compares all with eager."""
    paths, profile = [], BranchProfile()
    for args in calls:
        results = []
        for path in paths:
            try:
                results.append(run(path, args))
            except OtherPath:
                continue
        if not results:
            paths.append(trace_path(partial(capture, function, args), {}, args, profile))
            results = [run(paths[-1], args)]
        expected = copy.deepcopy(function)(*copy.deepcopy(args))
        for result in results:
            torch.testing.assert_close(opened(result), opened(expected), equal_nan=True)
    return len(paths)


def opened(result):
    return vars(result) if isinstance(result, SimpleNamespace) else result
