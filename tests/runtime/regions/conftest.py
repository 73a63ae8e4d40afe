import pytest

from refimpl.runtime.regions.work import tuned


@pytest.fixture(autouse=True)
def tiny_programs_loop():
    with tuned(
        least_work=0, least_tile_work=0, tiles=(4, 2), overhead=1, bucket_step=3, bucket_budget=0
    ):
        yield
