import pytest

from refimpl._torch_compat import HAS_LANCZOS
from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "F.interpolate(v.T[None], scale_factor=2.0)",
    "F.interpolate(v.T[None], scale_factor=0.6)",
    "F.interpolate(v.T[None], 7, mode='nearest-exact')",
    "F.interpolate(x.T[None], n)",
    "F.interpolate(v[None, None], scale_factor=1.2)",
    "F.interpolate(v[None, None], scale_factor=1.2, mode='nearest-exact')",
    "F.interpolate(v.T[None], 6, mode='linear')",
    "F.interpolate(v.T[None], scale_factor=1.3, mode='linear')",
    "F.interpolate(x.T[None], n, mode='linear', align_corners=True)",
    "F.interpolate(v.T[None], 3, mode='area')",
    "F.interpolate(v[None, None], scale_factor=1.5, mode='bilinear', recompute_scale_factor=True)",
    "F.interpolate(v[None, None], (5, 7), mode='bicubic')",
    "F.interpolate(v.view(1, 1, n, 2, 2), 3, mode='trilinear', align_corners=True)",
    "F.interpolate(v[None, None], (3, 6), mode='bilinear', antialias=True)",
    "F.interpolate(v[None, None], scale_factor=0.7, mode='bicubic', antialias=True)",
]


@over(EXPRESSIONS, quick=4)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)


@pytest.mark.sweep
@pytest.mark.skipif(not HAS_LANCZOS, reason="this torch has no Lanczos resampling")
def test_lanczos_matches_eager_at_every_size():
    assert_matches_eager("F.interpolate(v[None, None], (3, 3), mode='lanczos', antialias=True)")
