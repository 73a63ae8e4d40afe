import pytest

from refimpl.planning.machines import tuned


@pytest.fixture(autouse=True)
def tiny_programs_loop():
    with tuned(
        least_work=0,
        step=0,
        tiles=(4, 2),
        overhead=1,
        bucket_step=3,
        bucket_budget=0,
        mixing_share=0.6,
    ):
        yield
