// What the ROCm nodes have to tell the user, who may never see the console: during a run, and after it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { PACK, button, call, complain, copyButton, element, openDialog, paragraph, showNotice, tell } from "./common.js";
import { askToCompare } from "./compare.js";
import { lastReport, onReport } from "./runs.js";
import { openTabOf, showNode, workflowOf } from "./tabs.js";

const NOTICE_MILLISECONDS = 30000;
const HINT = "Show this node on the canvas";
const faults = new Set(); // the notices of faulty LoRAs, each with its run and its button to cancel
let lastNotice;

const nameOf = (report) => workflowOf(report)?.filename ?? report.name ?? "A workflow";

function compareButton(report, leave) {
  return button("Compare with stock", async () => {
    leave();
    if (await openTabOf(report)) askToCompare();
  });
}

function showReport(report) {
  if (!report) {
    const isOn = app.extensionManager.setting.get("RocmNinodes.Switch");
    return tell("info", `There is no report yet. ${isOn ? "Run" : "Turn the switch on in Settings, and run"} a workflow.`);
  }
  const { show, close } = openDialog("ROCm Report");
  const goTo = (node) => () => {
    close();
    showNode(report, node);
  };
  const row = (node, className, ...parts) => {
    const made = node ? Object.assign(button("", goTo(node)), { title: HINT }) : element("div");
    made.className = `ninodes-row ${className}`;
    made.append(...parts);
    return made;
  };
  const time = ({ title, node, share, words }) => {
    const bar = element("span", { className: "ninodes-bar" });
    bar.style.width = `${100 * share}%`;
    return row(node, "", element("span", {}, title), element("span", {}, bar), element("span", {}, words));
  };
  const section = ([node, [heading, ...lines]]) => [row(node, "ninodes-heading", heading), element("pre", {}, lines.join("\n"))];
  const chart = element("div", { className: "ninodes-chart", ariaLabel: "Where the time went" }, ...report.times.map(time));
  const label = paragraph(`${nameOf(report)}, ${new Date(report.ended).toLocaleString()}`, "ninodes-small");
  const first = report.error ? button("Show the node", goTo(report.error.node_id)) : compareButton(report, close);
  show(
    [label, paragraph(report.verdict, "ninodes-verdict"), chart, ...report.sections.flatMap(section)],
    [first, copyButton(report.text), button("Close", close)],
  );
}

function announce(report) {
  for (const { notice, cancel, prompt } of faults) {
    if (prompt === report.id) report.announce ? notice.remove() : cancel.remove(); // the report's notice repeats it
  }
  if (!report.announce) return;
  const actions = [button("Full report", () => showReport(report), "ninodes-main"), compareButton(report, () => notice.remove())];
  const notice = showNotice("report", [paragraph(nameOf(report), "ninodes-small"), paragraph(report.notice)], actions);
  lastNotice = notice;
  const expire = () => (notice.matches(":hover") ? setTimeout(expire, 2000) : notice.remove());
  if (!report.has_fault) setTimeout(expire, NOTICE_MILLISECONDS);
}

/** A LoRA does not work, and there is still time to cancel. */
function warnAtOnce(warning) {
  const cancel = button("Cancel the run", () => call("/interrupt", { prompt_id: warning.prompt }).catch(complain));
  const actions = [cancel, button("Show the node", () => showNode(warning, warning.culprit), "ninodes-main")];
  const content = [paragraph(nameOf(warning), "ninodes-small"), paragraph(warning.text)];
  const notice = showNotice(`fault ${warning.culprit}`, content, actions);
  notice.role = "alert";
  faults.add({ notice, cancel, prompt: warning.prompt });
}

app.registerExtension({
  name: "rocm-ninodes.notices",
  commands: [{ id: "RocmNinodes.Report", label: "Show the last ROCm report", function: () => showReport(lastReport()) }],
  menuCommands: [{ path: [PACK], commands: ["RocmNinodes.Report"] }],
  init() {
    onReport(announce);
  },
  setup() {
    api.addEventListener("promptQueueing", () => {
      lastNotice?.remove();
      for (const { notice } of faults) notice.remove();
      faults.clear();
    });
    api.addEventListener("rocm-ninodes.notice", ({ detail }) => {
      if (detail.culprit) return warnAtOnce(detail);
      const text = `${detail.text[0].toUpperCase()}${detail.text.slice(1)}`;
      tell(detail.warning ? "warn" : "info", text, window.LiteGraph.registered_node_types[detail.node]?.title);
    });
  },
});
