"""The guide that follows the model's Python, so that no symbol passes for a value."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import sympy
from torch import SymBool, Tensor
from torch.overrides import TorchFunctionMode

from refimpl._torch_compat import Args, FakeTensor, SymNumber, patches, pytree
from refimpl.errors import TraceError
from refimpl.tracing.code.bytecode import position_of
from refimpl.tracing.code.frames import FrameWatcher, Line, unwatched, unwatched_inside, users_frame
from refimpl.tracing.numbers.arithmetic import PLAIN_TYPES, plain
from refimpl.tracing.numbers.identity import Identities
from refimpl.tracing.numbers.methods import is_model, is_symbol_of
from refimpl.tracing.numbers.text import UNKNOWN_TEXT, is_only_reported, keeps_text, words_an_error
from refimpl.tracing.recording.one_path import OnePath
from refimpl.tracing.recording.recorder import Recorder

# einops hashes a size to learn whether it is a symbol, so that error is left to it.
_NAMES_A_SYMBOL = re.compile(r"^(?!unhashable).*Sym(Int|Float|Bool)|(int|float|bool) is not JSON")
_EAGERS_TYPES: dict[type, type] = {**PLAIN_TYPES, FakeTensor: Tensor}


class NumberGuide(OnePath):
    """By itself it allows one path, and so refuses what needs a value. `Chooser` takes them all."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.identities = Identities()
        self._is_wording = self._gave_placeholder = False
        self._unreturnable: TraceError | None = None

    @contextmanager
    def watching(self, builtins: Mapping[str, Callable[..., object]]) -> Iterator[None]:
        self.watcher = FrameWatcher(self, {"type": eagers_type, **builtins})
        with ExitStack() as stack:
            for kind in PLAIN_TYPES:
                for name in ("__format__", "__str__", "__repr__"):
                    stack.enter_context(
                        patches.replaced((kind, name), self._text_method(kind, name))
                    )
            stack.enter_context(_Results(self))
            stack.enter_context(self.watcher.watching())
            yield

    def called(self, frame: FrameType) -> None:
        self.recorder.weights.heap.add_frame(frame)
        if self._gave_placeholder and keeps_text(frame):
            self.kept_text()
        if frame.f_code.co_exceptiontable and frame.f_trace is None:
            self.watcher.follow(frame)
            frame.f_trace_opcodes = False
        if self.identities.may_be_tested_in(frame):
            self.watcher.follow(frame)

    def stepped(self, frame: FrameType, event: str, value: Any) -> None:
        self.identities.after_instruction()
        if event == "opcode":
            self.identities.before_instruction(frame)
        elif (
            event == "exception" and value[0] is TypeError and _NAMES_A_SYMBOL.search(str(value[1]))
        ):
            self.rejected_symbol(value[1])

    def rejected_symbol(self, error: TypeError) -> None:
        """Code in C takes only Python's own numbers, and the model's handler must not see that."""
        raise self.recorder.refusals.undecided or self.recorder.refusal(
            f"this line needs the value of a number that only the data knows ({error})",
            "Use refimpl.compile, which traces a path for each value.",
        )

    def computed(self, compute: Callable[[], object]) -> object:
        with unwatched():
            return self.given(compute())

    def given(self, result: object) -> Any:
        """`result`, as the model gets it."""
        if type(result) is list:
            return [self.given(item) for item in result]
        if type(result) is not SymBool:
            return result
        own = SymBool(result.node)  # Only the model holds this one.
        self.identities.watch(own, partial(self.compared, result, Line.of(users_frame())))
        return own

    def compared(self, flag: SymBool, line: Line) -> None:
        """The model has applied `is` to a bool that it got at `line`."""
        raise self.recorder.refusal(
            f"the model applies `is` to {self.graphs.describe(flag.node.expr)}, "
            "which only the data knows",
            "Use refimpl.compile, which traces each path when it is first taken.",
        )

    def kept_text(self) -> NoReturn:
        raise self.recorder.refusal(
            "the model keeps text with a number in it that only the data knows",
            "Use refimpl.compile, which traces a path for each value.",
        )

    def reject_placeholders(self, outputs: object) -> None:
        if self._unreturnable is not None:
            raise self._unreturnable
        if any(isinstance(x, str) and UNKNOWN_TEXT in x for x in pytree.tree_leaves(outputs)):
            self.kept_text()

    def expect(self, expr: sympy.Basic, message: Callable[[], object]) -> bool:
        return super().expect(expr, lambda: self.worded(message))

    def worded(self, message: Callable[[], object]) -> str:
        """A check's message, which names its symbols."""
        before, self._is_wording = self._is_wording, True
        try:
            return str(message())
        finally:
            self._is_wording = before

    def is_aside(self, frame: FrameType) -> bool:
        """A message that is built in case of need, or only logged, isn't worth a path."""
        return words_an_error(frame) or is_only_reported(*position_of(frame))

    def text(self, frame: FrameType, number: Any, method: str, *args: object) -> str:
        if type(number) in PLAIN_TYPES and not number.node.expr.is_Number:
            if self._is_wording:
                return str(number.node.expr)
            if self.is_aside(frame):
                self._gave_placeholder = True
                return UNKNOWN_TEXT
        return getattr(plain(number), method)(*args)

    def text_of_tensor(self, x: Tensor) -> str | None:
        """None leaves the text to torch, which describes the fake."""
        frame = users_frame()
        if not (self._is_wording or NumberGuide.is_aside(self, frame)):
            # It is raised only if the model returns, since a helper may be wording an error.
            self._unreturnable = self._unreturnable or self.recorder.refusal(
                "the model keeps the text of a tensor, whose values a trace doesn't have",
                "Format its .item(), or move this step outside the traced function.",
            )
        return None

    def _text_method(self, kind: type, name: str) -> Callable[..., object]:
        original = getattr(kind, name)

        def method(number: SymNumber, *args: object) -> object:
            if is_symbol_of(self.sizes, number) and is_model(sys._getframe(1)):
                return self.text(users_frame(), number, name, *args)
            return original(number, *args)

        return method


class _Results(TorchFunctionMode):
    """Sees the numbers and the text that the model takes from tensors."""

    def __init__(self, guide: NumberGuide) -> None:
        super().__init__()
        self._guide = guide

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Args = (),
        kwargs: Any = None,
    ) -> object:
        guide = self._guide
        with unwatched_inside(func):
            if func in (Tensor.__format__, Tensor.__repr__) and type(args[0]) is FakeTensor:
                if func is Tensor.__format__ and args[0].ndim == 0:
                    return guide.text(users_frame(), args[0].item(), "__format__", args[1])
                if text := guide.text_of_tensor(args[0]):
                    return text
            result = func(*args, **(kwargs or {}))
            return guide.given(result) if func in _GIVE_NUMBERS else result


_GIVE_NUMBERS = (Tensor.item, Tensor.tolist, Tensor.size, Tensor.numel, Tensor.shape.__get__)  # type: ignore[attr-defined]


def eagers_type(*args: object, **kwargs: object) -> type:
    kind = type(*args, **kwargs)
    return _EAGERS_TYPES.get(kind, kind) if len(args) == 1 else kind
