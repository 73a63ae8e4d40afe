from tests.decomps.expressions import assert_matches_eager, function_of, inputs


def test_the_graph_records_eagers_dtypes_and_strides():
    expression = "v.long() / 2, v.half() * x[0, 0], v.int() + n, v[:, None] > w, (v.T + 1).T"
    program = assert_matches_eager(expression, live=[8], gradients=False)
    recorded = [node.meta["val"] for node in program.graph.output_node().args[0]]
    assert [(y.dtype, y.stride(-1)) for y in recorded] == [
        (y.dtype, y.stride(-1)) for y in function_of(expression)(*inputs(8))
    ]
