"""Some of the other files' tests again, on the older frontend that ComfyUI pins."""

from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import pytest

from .editor import opened_editor
from .test_report import (  # noqa: F401
    test_a_failure_stays_with_its_workflow_and_its_report_starts_with_the_node,
    test_a_notice_opens_the_report_whose_rows_show_their_nodes_and_leads_to_compare,
)
from .test_workflows import (  # noqa: F401
    test_a_file_of_the_earlier_pack_in_the_api_format_opens_and_runs,
    test_a_node_in_a_subgraph_is_swapped_there,
    test_a_workflow_of_the_earlier_pack_opens_with_its_precision_and_without_its_monitor,
)


@pytest.fixture(scope="module")
def page(browser, server):
    with opened_editor(browser, server, Path(files("comfyui_frontend_package"), "static")) as opened:
        assert opened.evaluate("__COMFYUI_FRONTEND_VERSION__") == version("comfyui-frontend-package")
        yield opened
