"""The node that says how this workflow's run went, and what to do next."""

import asyncio
import uuid
from typing import Any

from comfy_api.latest import io

from ...rocm_ninodes.workflows.twins import REPORT
from ..host.execution import running_node
from ..host.server import running_job
from ..run import history
from ..run.reporting import account_of, account_of_latest_runs, written
from ..run.running import Run, perform
from ..schema import Node, node_schema

_PAUSE_SECONDS = 0.05


def _report(run: Run) -> str:
    run.outcome.work = "a report"
    job = running_job(node.prompt_id) if (node := running_node()) else None
    return written(account_of(job) if job else account_of_latest_runs()).text


class NinodesReport(Node):
    """Shows a verdict on the run, each of our nodes, and next steps."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "You can leave this empty: the report comes last. Connect any output to have it wait for that."
        schema = node_schema(
            "Report",
            "Report",
            "Says whether the picture is exact, where the time went, what ComfyUI warned of, and what to do next.",
            [io.AnyType.Input("after", optional=True, tooltip=tooltip)],
            [io.String.Output(tooltip="The report as text.")],
            ["doctor", "diagnostics", "timings", "slow"],
        )
        schema.is_output_node = True
        return schema

    @classmethod
    def state(cls, **inputs: Any) -> str:
        return uuid.uuid4().hex  # so that the report is always fresh

    @classmethod
    async def execute(cls, after: Any = None) -> io.NodeOutput:
        # ComfyUI starts an output node as early as it can, and comes back to a waiting one when nothing else is ready.
        await asyncio.sleep(_PAUSE_SECONDS)
        while history.others_are_running(REPORT):
            await asyncio.sleep(_PAUSE_SECONDS)
        text = perform(REPORT, "setup", None, _report)
        return io.NodeOutput(text, ui={"text": [text]})
