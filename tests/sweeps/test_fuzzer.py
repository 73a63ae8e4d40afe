import pytest

import refimpl
from tests.sweeps import fuzzer


@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_matches_eager(seed):
    assert fuzzer.check(seed) == {"status": "pass"}, fuzzer.source_of(seed)


def test_a_wrong_result_is_noticed(monkeypatch):
    monkeypatch.setattr(refimpl, "compile", lambda model: lambda x, keep: model(x + 1, keep))
    assert fuzzer.check(0)["status"] == "wrong"
