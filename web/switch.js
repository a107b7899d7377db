// The switch's toggle, and the notice after a run. The server holds the setting; ComfyUI's own copy only mirrors it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { PACK, button, call, copyButton, element, openDialog, rootGraph, tell } from "./common.js";

const IDS = { on: "RocmNinodes.Switch", precision: "RocmNinodes.SwitchPrecision" };
const ADDED = ":rocm-";
const NOTICE_MILLISECONDS = 20000;
let server; // its last answer; until there is one, a change is only ComfyUI restoring its copy
let notice, lastReport, failed;

async function mirror() {
  server = await call("/rocm-ninodes/switch");
  for (const [field, id] of Object.entries(IDS)) await app.extensionManager.setting.set(id, server[field]);
}

async function change(field, value) {
  if (!server || server[field] === value) return;
  server[field] = value;
  try {
    await call("/rocm-ninodes/switch", { [field]: value });
  } catch (error) {
    tell("warn", error.message);
    await mirror();
  }
}

function showReport() {
  if (!lastReport) return tell("info", "There is no report yet. Turn the switch on in Settings, and run a workflow.");
  const { show, close } = openDialog("ROCm Report");
  show([element("pre", {}, lastReport.text)], [copyButton(lastReport.text), button("Close", close)]);
}

async function announce(promptId) {
  const report = await call(`/rocm-ninodes/report/${encodeURIComponent(promptId)}?switched`);
  if (!report) return;
  lastReport = report;
  notice?.remove();
  const shown = element("div", { className: "ninodes-notice", role: "status" }, element("span", {}, report.notice));
  shown.append(button("Full report", showReport, "ninodes-main"), button("Dismiss", () => shown.remove()));
  document.body.append((notice = shown));
  const expire = () => (shown.matches(":hover") ? setTimeout(expire, 2000) : shown.remove());
  setTimeout(expire, NOTICE_MILLISECONDS);
}

/** The switch names a node that it adds as a part of the user's. Only the Vue renderer marks that one by itself. */
function markFailed(id) {
  failed = String(id).includes(ADDED) ? rootGraph().getNodeById(id.split(":")[0]) : undefined;
  if (failed) failed.has_errors = true;
  app.canvas.setDirty(true);
}

function clear() {
  notice?.remove();
  if (failed) failed.has_errors = false;
  failed = undefined;
}

app.registerExtension({
  name: "rocm-ninodes.switch",
  settings: [
    {
      id: IDS.precision,
      category: [PACK, "Switch", "Precision"],
      name: "VAE precision with the switch",
      tooltip: "Choose what the self-test advises. auto suits nearly everyone. mixed is nearly exact.",
      type: "combo",
      options: ["auto", "fp32", "mixed"],
      defaultValue: "auto",
      onChange: (value) => change("precision", value),
    },
    {
      id: IDS.on,
      category: [PACK, "Switch", "On"],
      name: "Use the ROCm nodes in every workflow",
      tooltip:
        "Stock loaders, samplers and VAE nodes run as their ROCm twins, for everyone who uses this server. " +
        "Your workflows stay as they are.",
      type: "boolean",
      defaultValue: false,
      onChange: (value) => change("on", value),
    },
  ],
  commands: [{ id: "RocmNinodes.Report", label: "Show the last ROCm report", function: showReport }],
  menuCommands: [{ path: [PACK], commands: ["RocmNinodes.Report"] }],
  async setup() {
    api.addEventListener("execution_start", clear);
    api.addEventListener("execution_error", ({ detail }) => markFailed(detail.node_id));
    api.addEventListener("execution_success", ({ detail }) => announce(detail.prompt_id).catch(console.warn));
    // Another browser may have changed it meanwhile, and so may a restart with other variables.
    window.addEventListener("focus", () => mirror().catch(console.warn));
    api.addEventListener("reconnected", () => mirror().catch(console.warn));
    await mirror();
  },
});
