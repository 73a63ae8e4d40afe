import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from refimpl.padded import Padded, reshaped


def test_unpad_gives_the_live_corner_through_jit():
    x = Padded(jnp.arange(12).reshape(3, 4), (2, 4))
    assert jax.jit(lambda x: x)(x).unpad().tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_each_dimension_needs_a_size():
    with pytest.raises(ValueError, match="needs 2 sizes"):
        Padded(jnp.ones((3, 4)), (2,))


SHAPES = [
    "u, v, 6",
    "u, v * 6",
    "u * v, 2, 3",
    "2, u, 3, v",
    "u * 2, 3, v",
    "6, v, 1, u",
    "6 * u * v,",
]


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(SHAPES, 2)))
def test_a_reshape_keeps_the_live_elements_in_order(old, new):
    sizes, capacities = {"u": jnp.asarray(2), "v": jnp.asarray(3)}, {"u": 4, "v": 5}
    x = Padded(jnp.arange(120).reshape(eval(old, capacities)), eval(old, sizes))
    result = Padded(reshaped(x, eval(new, capacities), eval(new, sizes)), eval(new, sizes))
    np.testing.assert_array_equal(np.ravel(result.unpad()), np.ravel(x.unpad()))
