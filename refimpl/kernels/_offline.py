"""The former name of `refimpl.kernels.testing`, which programs still import."""

from refimpl.kernels.testing import *  # noqa: F403
