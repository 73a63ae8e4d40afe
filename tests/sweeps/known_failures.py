"""The gate of each OpInfo sweep: the ops that fail, by their cause. Every other op must pass."""

_RESULTS_VARY = "chunk split unbind unbind_copy unsafe_chunk unsafe_split"
_RANK_VARIES = "corrcoef cov squeeze squeeze_copy"
_NO_LOWERING = "hash_tensor"
_IGNORED_SIZE = {"with no repeats, eager ignores a wrong output_size": "repeat_interleave"}
_ONE_GRAPH_CANT = {
    "the number of results depends on the size": _RESULTS_VARY,
    "the result loses a dimension at size 1": _RANK_VARIES,
    "only a tall matrix has residuals": "linalg.lstsq linalg.lstsq.grad_oriented",
    **_IGNORED_SIZE,
}
_JAX_CANT = {"it has no lowering": _NO_LOWERING, "JAX has no complex32": "chalf"}
_NO_GRADIENT = {
    "JAX has no complex32": "chalf",
    "eager's gradient of the first operand is wrong": "as_strided_scatter",
}
# Only these may give another result with no error. docs/differences.md has each cause.
DIFFERENCES = {
    "second_order": {
        "its samples aren't Hermitian, so eager's Hessian is asymmetric": "linalg.pinv.hermitian"
    },
    "dtypes": {
        "among equal values, another's index": "kthvalue topk",
        "eager rounds to half precision at each step": """
            addbmm grid_sampler_2d grid_sampler_3d nn.functional.grid_sample
        """,
        "the phase differs by whole turns": "logcumsumexp",
    },
}

CAUSES = {
    "tracing": {
        **_ONE_GRAPH_CANT,
        "the result is a Python bool": "allclose equal",
        "its Python branches on which side is longer": "pca_lowrank svd_lowrank",
    },
    "static": _JAX_CANT,
    "unbacked": _ONE_GRAPH_CANT | _JAX_CANT,
    "gradients": _NO_GRADIENT | _IGNORED_SIZE,
    "second_order": _NO_GRADIENT,
    "dtypes": {
        "it has no lowering": _NO_LOWERING,
        "uint8 has no lowering": "_upsample_bilinear2d_aa nn.functional.upsample_bilinear",
        "JAX has no complex32": "chalf complex view_as_complex",
        "a run-time number can't be complex": "item",
        "the sample seeds torch's generator": "nn.functional.multi_head_attention_forward",
    },
}


def passes_gate(sweep, results):
    """Prints each surprise. A listed op that passes is one, and so is an unlisted difference."""
    may_differ = " ".join(DIFFERENCES.get(sweep, {}).values()).split()
    known = {*may_differ, *" ".join(CAUSES[sweep].values()).split()}
    surprises = [
        f"{sweep}: {name} is {'listed' if name in known else 'not listed'} as a known failure, "
        f"and its state is {result['status']}"
        for name, result in results.items()
        if (result["status"] == "wrong" and name not in may_differ)
        or (result["status"] in ("pass", "skipped")) == (name in known)
    ]
    print(*surprises, sep="\n", end="\n" * bool(surprises))
    return not surprises
