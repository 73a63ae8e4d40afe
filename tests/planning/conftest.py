import pytest

from refimpl.planning.work import tuned


@pytest.fixture(autouse=True)
def tiny_programs_loop():
    with tuned(
        least_work=0,
        least_tile_work=0,
        tiles=(4, 2),
        overhead=1,
        bucket_step=3,
        bucket_budget=0,
        mixing_share=0.6,
    ):
        yield
