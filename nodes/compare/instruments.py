"""The nodes that Compare with stock and `bench` add to their prompts. They are hidden in the editor."""

from typing import Any

import comfy.model_management as management
from comfy_api.latest import io

from ...rocm_ninodes.comparison.prompts import KEEP, LOOK, STOPWATCH
from ...rocm_ninodes.device.meter import measure
from ..host.server import is_connected, running_editor
from ..run import life
from . import session
from .recorder import Timer, recorder_of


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
        readings = session.find(comparison).readings[run]
        if (watch := life.watched()) and watch.execution:
            timer = Timer(watch.execution, lambda key: measure(management.get_torch_device()), readings)
            watch.on_end.callback(timer.stop)
            watch.on_end.callback(_end_if_left, comparison, running_editor())
        return io.NodeOutput()


class Keep(io.ComfyNode):
    """Takes a result to be judged."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        schema = _schema(KEEP, "keep", io.Int.Input("index", min=0), io.AnyType.Input("value"))
        schema.is_input_list = True
        return schema

    @classmethod
    def execute(cls, comparison: list[str], run: list[int], index: list[int], value: list[Any]) -> io.NodeOutput:
        recorder_of(comparison[0]).keep(run[0], index[0], value)
        return io.NodeOutput()


class Look(io.ComfyNode):
    """Hands on a model whose precision decides how a picture is judged. In a branch that is not taken, none loads."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        schema = _schema(LOOK, "look", io.AnyType.Input("value"), io.String.Input("stage", optional=True))
        schema.is_output_node = False
        schema.outputs = [io.AnyType.Output()]
        return schema

    @classmethod
    def execute(cls, comparison: str, run: int, value: Any, stage: str = "") -> io.NodeOutput:
        return io.NodeOutput(recorder_of(comparison).look(stage, value))
