"""Every private torch API that refimpl uses, so that a new torch release has one place to break.

`patches` is imported by name, and all else from here.
"""

# ruff: noqa: F403
from refimpl._torch_compat.autograd import *
from refimpl._torch_compat.modes import *
from refimpl._torch_compat.modules import *
from refimpl._torch_compat.names import *
from refimpl._torch_compat.ops import *
from refimpl._torch_compat.quantisers import *
from refimpl._torch_compat.sizes import *
from refimpl._torch_compat.sparse import *
from refimpl._torch_compat.tensors import *
from refimpl._torch_compat.transforms import *
