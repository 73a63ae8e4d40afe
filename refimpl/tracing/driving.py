"""The ways to run a model under the recorder: on its only path, or on one of several."""

from collections.abc import Callable, Sequence

from refimpl.tracing.blocks.merger import Merger
from refimpl.tracing.blocks.stand_ins import MergingStandIns
from refimpl.tracing.capturing import Capture
from refimpl.tracing.numbers.guide import NumberGuide
from refimpl.tracing.paths.chooser import Chooser, NeedsPlainValues, Symbols
from refimpl.tracing.paths.decisions import Answers, BranchProfile, Path, Retrace
from refimpl.tracing.paths.stand_ins import StandIns
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.recording.sizes import Sizes

# Tests switch it off, and each subset of blocks and each length of a loop is then a path.
_MERGES_BLOCKS = True


def on_the_only_path(recorder: Recorder, call: Callable[[], object]) -> object:
    """Refuses whatever needs a value that only the data knows."""
    guide = recorder.sizes.guide = NumberGuide(recorder)
    with guide.watching({}):
        outputs = call()
    guide.reject_placeholders(outputs)
    return outputs


def trace_path(
    capture: Callable[..., Capture],
    forced: Answers,
    inputs: Sequence[object] | None,
    profile: BranchProfile,
) -> Path:
    """Calls `capture(shape_env=...)` for the path with the `forced` answers that `inputs` take."""
    symbols = Symbols.ALL
    runs: list[Chooser] = []

    def drive(recorder: Recorder, call: Callable[[], object]) -> object:
        # A second run shows whether the model has settled, so it must take the first one's path.
        answers = {d.question: d.answer for d in runs[0].decisions} if runs else forced
        if _MERGES_BLOCKS:
            merger = Merger(recorder, answers, inputs, profile, symbols)
            stand_ins: StandIns = MergingStandIns(merger)
        else:
            stand_ins = StandIns(Chooser(recorder, answers, inputs, profile, symbols))
        runs.append(stand_ins.chooser)
        return _on_a_chosen_path(stand_ins, call)

    while True:
        runs.clear()
        try:
            captured = capture(shape_env=Sizes(drive))
        except NeedsPlainValues:
            symbols = Symbols(symbols - 1)
        except Retrace:
            continue
        else:
            chooser = runs[0]
            decisions, raised = tuple(chooser.decisions), chooser.raised
            traceback = raised.__traceback__ if raised else None
            speculated = frozenset(chooser.speculated)
            return Path(
                captured, decisions, raised, chooser.quotes_data, traceback, profile, speculated
            )
        finally:
            for run in runs:
                run.oracle.forget()


def _on_a_chosen_path(stand_ins: StandIns, call: Callable[[], object]) -> object:
    """If the model raises after a decision, the path ends there with no outputs."""
    chooser = stand_ins.chooser
    chooser.sizes.guide = chooser
    with chooser.choosing():
        try:
            with chooser.watching(stand_ins.builtins), stand_ins.installed():
                outputs = chooser.returned(call())
        except Exception as error:
            chooser.end_in(error)
            outputs = ()
        chooser.stop_if_abandoned()
    return outputs
