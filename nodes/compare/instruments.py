"""The nodes that a comparison adds to its prompts. They are hidden in the editor."""

from contextlib import ExitStack
from typing import Any

import comfy.model_management as management
from comfy_api.latest import io

from ...rocm_ninodes.device.meter import Reading, measure
from ...rocm_ninodes.hardware import synchronize
from ...rocm_ninodes.policy import dtype_name
from ...rocm_ninodes.workflows.comparing import KEEP, LOOK, STOPWATCH
from ..host.patchers import compute_dtype
from ..host.quantized import is_quantized
from ..host.server import is_connected, running_editor
from ..run import history, life
from . import session


class Timer:
    """Measures each node of one prompt, stock's too."""

    def __init__(self, readings: dict[str, Reading]) -> None:
        self._readings = readings
        self._device = management.get_torch_device()
        self._measuring = ExitStack()
        self._current: tuple[str, Reading] | None = None

    def start(self, key: str) -> None:
        self.stop()  # a node with a lazy input starts again when it has that
        synchronize(self._device)
        self._current = key, self._measuring.enter_context(measure(self._device))

    def finish(self, key: str) -> None:
        if (current := self._current) is not None and current[0] == key:
            self.stop()
            self._readings[key] = current[1]

    def stop(self) -> None:
        self._current = None
        self._measuring.close()


def _schema(node_id: str, title: str, *inputs: Any) -> io.Schema:
    return io.Schema(
        node_id=node_id,
        display_name=f"ROCm Compare: {title}",
        category="ROCm Ninodes/internal",
        description="Compare with stock adds this node to its runs. It has no use in a workflow.",
        inputs=[io.String.Input("comparison"), io.Int.Input("run", min=0, max=2 * session.MOST_TIMED + 1), *inputs],
        is_output_node=True,
        is_dev_only=True,
    )


def _end_if_left(comparison: str, editor: str | None) -> None:
    """A tab that has crashed cannot say that it has gone."""
    if editor is not None and not is_connected(editor):
        session.end(comparison)


class Stopwatch(io.ComfyNode):
    """An output node without links, so ComfyUI runs it before any that does work."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema(STOPWATCH, "stopwatch")

    @classmethod
    def execute(cls, comparison: str, run: int) -> io.NodeOutput:
        timer = Timer(session.find(comparison).readings[run])
        if (watch := life.watched()) and watch.execution:
            watch.execution.listen("rocm_ninodes_compare", timer.start, timer.finish)
            watch.on_end.callback(timer.stop)  # after an error or Cancel, no node ends
            watch.on_end.callback(_end_if_left, comparison, running_editor())
        return io.NodeOutput()


class Keep(io.ComfyNode):
    """Takes a picture to be judged."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        schema = _schema(KEEP, "keep", io.Int.Input("index", min=0), io.AnyType.Input("value"))
        schema.is_input_list = True
        return schema

    @classmethod
    def execute(cls, comparison: list[str], run: list[int], index: list[int], value: list[Any]) -> io.NodeOutput:
        found = session.find(comparison[0])
        found.outcomes += history.outcomes_so_far(life.in_force())
        found.keep(run[0], index[0], value)
        return io.NodeOutput()


class Look(io.ComfyNode):
    """Hands on a model whose precision decides how a picture is judged. In a branch that is not taken, none loads."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        schema = _schema(LOOK, "look", io.AnyType.Input("value"))
        schema.is_output_node, schema.outputs = False, [io.AnyType.Output()]
        return schema

    @classmethod
    def execute(cls, comparison: str, run: int, value: Any) -> io.NodeOutput:
        found, model = session.find(comparison), getattr(value, "model_patcher", value)
        if hasattr(model, "get_model_object"):
            found.precisions[True].add(dtype_name(compute_dtype(model)))
            found.quantized |= any(map(is_quantized, model.model.parameters()))
        elif hasattr(model, "vae_dtype"):
            found.precisions[False].add(dtype_name(model.vae_dtype))
        return io.NodeOutput(value)
