"""Runs eager's control flow ops without Dynamo, which takes seconds to compile each of them."""

from unittest import mock

from torch._higher_order_ops import utils


def control_flow_in_python():
    return mock.patch.object(utils, "_hop_compile_and_call", lambda function, args: function(*args))
