"""From a PyTorch model with data-dependent shapes to a functional ATen graph."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.export import ExportedProgram

from refimpl._torch_compat import OpOverload
from refimpl.errors import TraceError
from refimpl.tracing.adopting import adopt
from refimpl.tracing.autograd import backward_ops  # noqa: F401 (registers its transcriptions)
from refimpl.tracing.capturing import Capture, capture, release
from refimpl.tracing.driving import on_the_only_path
from refimpl.tracing.recording.sizes import Sizes
from refimpl.tracing.recording.weights import StateTensor

__all__ = ["Capture", "StateTensor", "adopt", "capture", "trace"]


def trace(
    model: Callable[..., object],
    args: tuple[object, ...],
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: Any = None,
    decompositions: Mapping[OpOverload, Callable[..., object]] | None = None,
) -> ExportedProgram:
    """Traces a module or a function whose sizes may depend on its data.

    `dynamic_shapes` is `torch.export`'s. `decompositions=None` gives core ATen, `{}` gives the
    functional pre-dispatch graph, and a table gives what it says.
    """
    options = {"dynamic_shapes": dynamic_shapes, "decompositions": decompositions}
    sizes = Sizes(on_the_only_path)
    captured = capture(model, args, kwargs, shape_env=sizes, **options)
    release(sizes)
    if captured.specialised:
        raise TraceError(
            f"dynamic_shapes leaves {', '.join(captured.specialised)} free, but the model works "
            "only at the example's size there. Use Dim.AUTO or a static size."
        )
    return captured.program
