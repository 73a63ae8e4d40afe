"""The gate of each OpInfo sweep: the ops that fail, by their cause. Every other op must pass."""

_RESULTS_VARY = "chunk split unbind unbind_copy unsafe_chunk unsafe_split"
_RANK_VARIES = "corrcoef cov squeeze squeeze_copy"
_NO_LOWERING = """
    hash_tensor linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve
    max_pool2d_with_indices_backward native_dropout_backward
"""
_ONE_GRAPH_CANT = {
    "the number of results depends on the size": _RESULTS_VARY,
    "the result loses a dimension at size 1": _RANK_VARIES,
    "only a tall matrix has residuals": "linalg.lstsq linalg.lstsq.grad_oriented",
    "with no repeats, eager ignores a wrong output_size": "repeat_interleave",
}
_JAX_CANT = {"it has no lowering": _NO_LOWERING, "JAX has no complex32": "chalf"}

CAUSES = {
    "tracing": {
        **_ONE_GRAPH_CANT,
        "the result is a Python bool": "allclose equal",
        "its Python branches on which side is longer": "pca_lowrank svd_lowrank",
    },
    "static": {**_JAX_CANT, "it is a backward op": "_softmax_backward_data"},
    "unbacked": _ONE_GRAPH_CANT | _JAX_CANT,
    "gradients": {},
    "dtypes": {},
}


def passes_gate(sweep, results):
    """Prints each surprise. A listed op that passes is one, and no op may be silently wrong."""
    known = {name for names in CAUSES[sweep].values() for name in names.split()}
    surprises = [
        f"{sweep}: {name} is {'listed' if name in known else 'not listed'} as a known failure, "
        f"and its state is {result['status']}"
        for name, result in results.items()
        if result["status"] == "wrong"
        or (result["status"] in ("pass", "skipped")) == (name in known)
    ]
    print(*surprises, sep="\n", end="\n" * bool(surprises))
    return not surprises
