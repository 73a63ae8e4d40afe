import warnings

import pytest

from tests.tracing.blocks import experts, programs
from tests.tracing.blocks.experts import every_subset
from tests.tracing.blocks.programs import EVERY_CHOICE, X
from tests.tracing.paths.helpers import paths_needed


@pytest.mark.parametrize("loop", experts.ONE_PATH)
def test_one_path_serves_every_subset_of_experts(loop):
    assert paths_needed(experts.Mixture(loop, 3), every_subset(3)) == 1


def test_one_path_serves_even_if_the_first_call_skips_the_first_experts():
    assert paths_needed(experts.Mixture(experts.if_any, 3), every_subset(3)[::-1][2:]) == 1


def test_a_loop_over_distinct_values_ends_where_the_experts_do():
    assert paths_needed(experts.Mixture(experts.over_unique, 3), every_subset(3)) == 1


def test_a_total_that_starts_as_none_takes_a_path_for_each_first_expert():
    assert paths_needed(experts.Mixture(experts.starting_from_none, 3), every_subset(3)) == 3


@pytest.mark.parametrize("loop", [experts.indexing_the_list, experts.filling_a_dict])
def test_python_that_sees_the_subset_takes_a_path_for_each(loop):
    assert paths_needed(experts.Mixture(loop, 2), every_subset(2)) == 3


@pytest.mark.parametrize("function", programs.ONE_PATH)
def test_a_block_of_tensor_code_needs_no_path(function):
    assert paths_needed(function, EVERY_CHOICE) == 1


@pytest.mark.parametrize("function", programs.ANY_PATHS)
def test_any_other_effect_of_a_block_is_eagers(function):
    paths_needed(function, EVERY_CHOICE)


def test_a_block_that_never_ran_is_not_traced():
    def warns(x):
        if x.isnan().any():
            warnings.warn("NaN", stacklevel=1)
        return x

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert paths_needed(warns, [(X,), (-X,)]) == 1
    assert "NaN" not in [str(each.message) for each in caught]
