// Shows the text of a ROCm Report node inside the node. The text is kept for the browser tab and not in the workflow,
// so it survives a reload, a switch of workflows and an undo, and is in no picture that the user shares.
import { app } from "../../scripts/app.js";
import { activeWorkflow, allGraphs, element, onWorkflowOpened, rootGraph } from "./common.js";
import { onReport } from "./runs.js";

const TYPE = "NinodesReport";
const PREFIX = "rocm-ninodes.report";
const NO_ID = "00000000-0000-0000-0000-000000000000";
const boxes = new WeakMap();
const tokens = new WeakMap(); // by workflow, which stays the same when a save gives it another path

// Two copies of one workflow share its id, and a later workflow may get an earlier one's path. So a tab is both.
const tabName = (workflow) => `${PREFIX}.tab:${workflow?.path}`;

/** The open workflow's token, if it has been queued. One from the API format gets its id only when it is reopened. */
function tab() {
  const workflow = activeWorkflow();
  const [id, token] = (tokens.get(workflow) ?? sessionStorage.getItem(tabName(workflow)))?.split(" ") ?? [];
  return id === rootGraph().id || id === NO_ID ? token : undefined;
}

function queuedTab() {
  const token = tab() ?? Math.random().toString(36).slice(2, 10);
  tokens.set(activeWorkflow(), `${rootGraph().id} ${token}`);
  return token;
}

/** For a reload, under the paths that the workflows have by then. */
function keepTokens() {
  for (const workflow of app.extensionManager.workflow.openWorkflows.filter((open) => tokens.has(open))) {
    sessionStorage.setItem(tabName(workflow), tokens.get(workflow));
  }
}

// Within a subgraph, an id is a path such as "12:3".
const key = (tab, id) => `${PREFIX}:${tab}:${String(id).split(":").at(-1)}`;

function showAll() {
  for (const node of allGraphs().flatMap((graph) => graph.nodes)) {
    if (boxes.has(node)) boxes.get(node).value = sessionStorage.getItem(key(tab(), node.id)) ?? "";
  }
}

function store(report) {
  for (const [id, token] of Object.entries(report.boxes)) if (token) sessionStorage.setItem(key(token, id), report.text);
  showAll();
}

app.registerExtension({
  name: "rocm-ninodes.report",
  init() {
    onReport(store);
  },
  setup() {
    onWorkflowOpened(showAll);
    window.addEventListener("pagehide", keepTokens);
  },
  nodeCreated(node) {
    if (node.comfyClass !== TYPE) return;
    const placeholder = "Run the workflow to see the report.";
    const area = element("textarea", { className: "ninodes-report", readOnly: true, placeholder, ariaLabel: "Report" });
    area.dataset.captureWheel = "true";
    const box = element("div", { className: "ninodes-report-box" }, area);
    const widget = node.addDOMWidget("report", "ninodes-report", box, { getMinHeight: () => 220, hideOnZoom: false });
    boxes.set(node, area);
    widget.serialize = false; // keeps it out of the workflow
    // A queued prompt carries the tab's token, and its report hands it back. An exported one carries nothing.
    widget.options.serialize = false;
    widget.beforeQueued = () => (widget.options.serialize = true);
    widget.serializeValue = () => {
      widget.options.serialize = false;
      return queuedTab();
    };
    node.setSize([560, 460]);
    setTimeout(showAll);
  },
});
