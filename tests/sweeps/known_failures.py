"""The gate of each OpInfo sweep: the ops that fail, by their cause. Every other op must pass."""

_RESULTS_VARY = "chunk split unbind unbind_copy unsafe_chunk unsafe_split"
_RANK_VARIES = "corrcoef cov squeeze squeeze_copy"
_NO_LOWERING = """
    hash_tensor linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve _softmax_backward_data
    max_pool2d_with_indices_backward native_dropout_backward
"""
_ONE_GRAPH_CANT = {
    "the number of results depends on the size": _RESULTS_VARY,
    "the result loses a dimension at size 1": _RANK_VARIES,
    "only a tall matrix has residuals": "linalg.lstsq linalg.lstsq.grad_oriented",
    "with no repeats, eager ignores a wrong output_size": "repeat_interleave",
}
_JAX_CANT = {"it has no lowering": _NO_LOWERING, "JAX has no complex32": "chalf"}
_BACKWARD_OPS = "_softmax_backward_data max_pool2d_with_indices_backward native_dropout_backward"
# Only these may give another result with no error. docs/differences.md has each cause.
DIFFERENCES = {
    "gradients": {
        "eager's gradient isn't the mathematical one": """
            as_strided_scatter cholesky_inverse cholesky_solve masked.prod native_group_norm
        """,
        "rounding moves one of 79,200 elements by 4e-4 of itself": "grid_sampler_3d",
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
    "gradients": {
        "it is a backward op, with no lowering": _BACKWARD_OPS,
        "JAX has no complex32": "chalf",
        "eager's own backward pass crashes when no row is selected": "nn.functional.pdist",
        "the zeroth power is a constant here, and eager tracks it": "linalg.matrix_power",
    },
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
