"""The doctor's findings, in the graph."""

import math
from typing import Any

import comfy.memory_management
from comfy_api.latest import io

from ..rocm_ninodes.doctor.findings import as_text, examine
from ..rocm_ninodes.layout import surrounding_comfyui
from .run import RECENT, Run, perform
from .schema import node_schema


def _report(run: Run) -> str:
    dynamic_vram = comfy.memory_management.aimdo_enabled
    recent = [each.line for each in RECENT if each.node != run.node]
    findings = examine(run.device, comfyui=surrounding_comfyui(), recent=recent, dynamic_vram=dynamic_vram)
    run.outcome.work = f"{len(findings['advice'])} pieces of advice"
    return as_text(findings)


class NinodesReport(io.ComfyNode):
    """Shows the device, the policy, recent timings and advice."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        schema = node_schema(
            "Report",
            "Report",
            "Shows the device, the policy in force, the latest node timings and advice.",
            [io.AnyType.Input("after", optional=True, tooltip="Connect any output, and the report waits for it.")],
            [io.String.Output(tooltip="The report as text.")],
            ["doctor", "diagnostics", "timings"],
        )
        schema.is_output_node = True
        return schema

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> float:
        return math.nan  # never equal to itself, so the report is always fresh

    @classmethod
    def execute(cls, after: Any = None) -> io.NodeOutput:
        text = perform("NinodesReport", None, _report)
        return io.NodeOutput(text, ui={"text": [text]})
