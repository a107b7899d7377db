"""The nodes that a comparison adds to its prompts. They are hidden in the editor."""

from contextlib import ExitStack
from typing import Any

import comfy.model_management as management
from comfy.quant_ops import QuantizedTensor
from comfy_api.latest import io
from comfy_execution.progress import ProgressHandler, add_progress_handler

from ...rocm_ninodes.device.meter import Reading, measure
from ...rocm_ninodes.hardware import synchronize
from ...rocm_ninodes.policy import dtype_name
from ...rocm_ninodes.workflows.comparing import KEEP, LOOK, STOPWATCH
from .. import history, host, watching
from ..host import compute_dtype
from . import session


class Timer(ProgressHandler):
    """ComfyUI tells it when each node of one prompt starts and ends, stock's too."""

    def __init__(self, comparison: session.Comparison, run: int) -> None:
        super().__init__("rocm_ninodes_compare")
        self._readings, self._device = comparison.readings[run], management.get_torch_device()
        self._measuring = ExitStack()
        self._current: tuple[str, Reading] | None = None

    def start_handler(self, node_id: str, state: Any, prompt_id: str) -> None:
        self.reset()  # a node with a lazy input starts again when it has that
        synchronize(self._device)
        self._current = node_id, self._measuring.enter_context(measure(self._device))

    def finish_handler(self, node_id: str, state: Any, prompt_id: str) -> None:
        if (current := self._current) is not None and current[0] == node_id:
            self.reset()
            self._readings[node_id] = current[1]

    def reset(self) -> None:
        """ComfyUI also calls this when its next prompt starts."""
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


def _end_if_left(comparison: str, client: str | None) -> None:
    """A tab that has crashed cannot say that it has gone."""
    if client in host.EDITORS and client not in host.prompt_server().sockets:
        session.end(comparison)


class Stopwatch(io.ComfyNode):
    """An output node without links, so ComfyUI runs it before any that does work."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema(STOPWATCH, "stopwatch")

    @classmethod
    def execute(cls, comparison: str, run: int) -> io.NodeOutput:
        add_progress_handler(timer := Timer(session.find(comparison), run))
        if watch := watching.current():
            watch.on_end.callback(timer.reset)  # after an error or Cancel, no node ends
            watch.on_end.callback(_end_if_left, comparison, host.prompt_server().client_id)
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
        found.outcomes += history.outcomes_so_far()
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
            found.quantized |= any(isinstance(weight, QuantizedTensor) for weight in model.model.parameters())
        elif hasattr(model, "vae_dtype"):
            found.precisions[False].add(dtype_name(model.vae_dtype))
        return io.NodeOutput(value)
