"""The node that says how this workflow's run went, and what to do next."""

import asyncio
import uuid
from typing import Any

import comfy.memory_management
import nodes as stock
from comfy_api.latest import io

from ..rocm_ninodes.doctor.report import Node, report
from ..rocm_ninodes.kernels.standing import why_off
from ..rocm_ninodes.workflows.building import sources_of
from ..rocm_ninodes.workflows.samplers import foreign_samplers
from . import history
from .run import RECENT, Run, perform
from .schema import node_schema

_KIND = "NinodesReport"
_PAUSE_SECONDS = 0.05


def _nodes() -> list[Node]:
    if (now := history.running()) is None:  # there is no workflow, so the runs since the last report stand for one
        start = max((index + 1 for index, each in enumerate(RECENT) if each.node == _KIND), default=0)
        return [Node(_title(each.node.partition(".")[0]), each.node, [each]) for each in list(RECENT)[start:]]
    prompt_id, prompt, _ = now
    classes = {key: stock.NODE_CLASS_MAPPINGS.get(each.get("class_type")) for key, each in prompt.items()}
    needed = sources_of(prompt, [key for key, kind in classes.items() if getattr(kind, "OUTPUT_NODE", False)])
    foreign, nodes = dict(foreign_samplers({key: {"inputs": {}, **prompt[key]} for key in needed})), []
    for key in (key for key in needed if prompt[key]["class_type"] != _KIND):
        kind, (ran_in, outcomes) = prompt[key]["class_type"], history.last_run(prompt, key)
        title = str((prompt[key].get("_meta") or {}).get("title") or _title(kind))
        nodes.append(Node(title, kind, outcomes, ran_in != prompt_id, key in foreign))
    return nodes


def _title(kind: str) -> str:
    return str(stock.NODE_DISPLAY_NAME_MAPPINGS.get(kind) or kind)


def _report(run: Run) -> str:
    on_gpu, nodes = run.device.type == "cuda", _nodes()
    off = why_off(run.hardware, run.device)
    steps = [f"Decoding is slower than it could be, because {off}."] if off else []
    run.outcome.work = f"a report on {sum(bool(each.outcomes) for each in nodes)} nodes"
    dynamic = ", with DynamicVRAM" if comfy.memory_management.aimdo_enabled else ""
    return f"{report(nodes, on_gpu, steps)}\n\nDevice: {run.hardware.name}{dynamic}. Policy: {run.policy.profile}."


class NinodesReport(io.ComfyNode):
    """Shows a verdict on the run, each of our nodes, and next steps."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "You can leave this empty: the report comes last. Connect any output to have it wait for that."
        schema = node_schema(
            "Report",
            "Report",
            "Says whether the ROCm nodes helped in this run, whether the picture is exact, and what to do next.",
            [io.AnyType.Input("after", optional=True, tooltip=tooltip)],
            [io.String.Output(tooltip="The report as text.")],
            ["doctor", "diagnostics", "timings", "slow"],
        )
        schema.is_output_node = True
        return schema

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        return uuid.uuid4().hex  # so that the report is always fresh

    @classmethod
    async def execute(cls, after: Any = None) -> io.NodeOutput:
        # ComfyUI starts an output node as early as it can, and comes back to a waiting one when nothing else is ready.
        await asyncio.sleep(_PAUSE_SECONDS)
        while history.others_are_running(_KIND):
            await asyncio.sleep(_PAUSE_SECONDS)
        text = perform(_KIND, None, _report)
        workflow = (getattr(cls.hidden, "extra_pnginfo", None) or {}).get("workflow") or {}
        return io.NodeOutput(text, ui={"text": [text], "workflow": [workflow.get("id")]})
