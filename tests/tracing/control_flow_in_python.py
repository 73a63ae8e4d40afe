"""Runs eager's control flow ops without Dynamo, which takes seconds to compile each of them."""

from contextlib import ExitStack, contextmanager

from refimpl._torch_compat.patches import control_flow_without_dynamo, swapped


@contextmanager
def control_flow_in_python():
    with ExitStack() as stack:
        for swap in control_flow_without_dynamo:
            stack.enter_context(swapped(*swap))
        yield
