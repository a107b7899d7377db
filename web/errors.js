// ComfyUI reports a failed node in general words, and keeps the error's own text behind a click or among its details.
// Ours is written for the user, so it is shown above all that, in the workflow that failed, until that is queued again.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { activeWorkflow, button, element, onWorkflowOpened, paragraph, showNotice } from "./common.js";
import { onReport } from "./runs.js";
import { showNode, workflowOf } from "./tabs.js";

const OURS = /(^|\.)rocm_ninodes\.errors\.\w+$/;
const failed = new WeakMap(); // by workflow, the report of its run
let banner;
let pointer; // to a workflow that has failed behind the open one

function showBanner() {
  banner?.remove();
  const report = failed.get(activeWorkflow());
  if (!report) return;
  if (pointer?.report === report) pointer.notice.remove();
  const buttons = element("footer", {}, button("Show the node", () => showNode(report, report.error.node_id)), button("Close", dismiss));
  const place = element("small", {}, `"${report.error.title}" has stopped, in the workflow "${activeWorkflow().filename}".`);
  const parts = [paragraph(report.error.exception_message.trim()), buttons, place];
  banner = document.body.appendChild(element("div", { id: "rocm-ninodes-error", className: "ninodes-banner", role: "alert" }, ...parts));
}

function dismiss() {
  failed.delete(activeWorkflow());
  showBanner();
}

function note(report) {
  if (!OURS.test(report.error?.exception_type ?? "")) return;
  const workflow = workflowOf(report);
  if (workflow) failed.set(workflow, report);
  if (workflow === activeWorkflow()) return showBanner();
  const content = [paragraph(report.name ?? "A workflow that is not open", "ninodes-small"), paragraph(report.verdict)];
  const actions = workflow ? [button("Show the node", () => showNode(report, report.error.node_id), "ninodes-main")] : [];
  pointer = { report, notice: showNotice("failure", content, actions) };
}

app.registerExtension({
  name: "rocm-ninodes.errors",
  init() {
    onReport(note);
  },
  setup() {
    onWorkflowOpened(showBanner);
    api.addEventListener("promptQueueing", dismiss);
  },
});
