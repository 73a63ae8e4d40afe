import pytest
import torch
from torch import fft

from tests.lowerings.selections import assert_selection_matches, assert_selection_trains, randn


def test_transforms_along_and_across_a_selection_train():
    def transforms(v):
        z = torch.view_as_complex(v.view(-1, 2, 2))
        return (
            fft.rfft(v, dim=0),
            fft.ifft2(z, norm="ortho"),
            fft.irfft(z.conj(), v.shape[0], dim=0),
            fft.irfft2(z),
            fft.rfft(torch.polar(v.abs(), v).imag),
        )

    assert_selection_trains(transforms, randn(7, 4), (7, 4, 1))


def test_a_transform_of_nothing_fails():
    assert_selection_matches(fft.fft, randn(4))


@pytest.mark.sweep
def test_a_length_whose_square_overflows_32_bits():
    def transform(v):
        return fft.fft(v, norm="forward")

    assert_selection_matches(transform, randn(70_000), (69_997,))
