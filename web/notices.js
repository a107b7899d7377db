// What the ROCm nodes have to tell the user, who may never see the console: during a run, and after it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { PACK, activeWorkflow, button, call, copyButton, element, openDialog, tell } from "./common.js";

const LAST = "rocm-ninodes.last-report";
const NOTICE_MILLISECONDS = 20000;
let notice, introduced;

/** The server sends progress and notices of its own only to clients that can show them. */
function introduce() {
  if (!api.clientId || introduced === api.clientId) return;
  introduced = api.clientId;
  call("/rocm-ninodes/editor", { client: introduced }).catch(console.warn);
}

/** Where the time went: a bar for each node. */
function chart(times) {
  const row = ({ title, share, words }) => {
    const bar = element("div", { className: "ninodes-bar" });
    bar.style.width = `${100 * share}%`;
    return [element("span", { title }, title), element("div", {}, bar), element("span", {}, words)];
  };
  return element("div", { className: "ninodes-chart", ariaLabel: "Where the time went" }, ...times.flatMap(row));
}

function showReport() {
  const report = JSON.parse(sessionStorage.getItem(LAST));
  if (!report) {
    const isOn = app.extensionManager.setting.get("RocmNinodes.Switch");
    return tell("info", `There is no report yet. ${isOn ? "Run" : "Turn the switch on in Settings, and run"} a workflow.`);
  }
  const { show, close } = openDialog("ROCm Report");
  const label = element("p", { className: "ninodes-small" }, report.label);
  show([label, chart(report.times ?? []), element("pre", {}, report.text)], [copyButton(report.text), button("Close", close)]);
}

async function conclude({ type, detail }) {
  const report = await call(`/rocm-ninodes/report/${encodeURIComponent(detail.prompt_id)}?editor`);
  if (!report) return;
  const open = [activeWorkflow(), ...app.extensionManager.workflow.openWorkflows];
  const name = open.find((workflow) => workflow?.activeState?.id === report.workflow)?.filename ?? "A workflow";
  const label = `${name}, ${new Date(detail.timestamp).toLocaleString()}`;
  sessionStorage.setItem(LAST, JSON.stringify({ ...report, label }));
  if (!report.switched || type !== "execution_success") return;
  notice?.remove();
  const shown = element("div", { className: "ninodes-notice", role: "status" }, element("span", {}, report.notice));
  shown.append(button("Full report", showReport, "ninodes-main"), button("Dismiss", () => shown.remove()));
  document.body.append((notice = shown));
  const expire = () => (shown.matches(":hover") ? setTimeout(expire, 2000) : shown.remove());
  setTimeout(expire, NOTICE_MILLISECONDS);
}

app.registerExtension({
  name: "rocm-ninodes.notices",
  commands: [{ id: "RocmNinodes.Report", label: "Show the last ROCm report", function: showReport }],
  menuCommands: [{ path: [PACK], commands: ["RocmNinodes.Report"] }],
  setup() {
    introduce();
    api.addEventListener("status", introduce);
    api.addEventListener("reconnecting", () => (introduced = undefined));
    api.addEventListener("rocm-ninodes.notice", ({ detail }) => {
      const text = `${detail.text[0].toUpperCase()}${detail.text.slice(1)}`;
      tell(detail.warning ? "warn" : "info", text, window.LiteGraph.registered_node_types[detail.node]?.title);
    });
    api.addEventListener("execution_start", () => notice?.remove());
    for (const ending of ["execution_success", "execution_error", "execution_interrupted"]) {
      api.addEventListener(ending, (event) => conclude(event).catch(console.warn));
    }
  },
});
