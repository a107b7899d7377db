// The switch's settings. The server holds them; ComfyUI's own copy only mirrors them.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { PACK, call, tell } from "./common.js";

const SETTINGS = {
  resume_after: {
    id: "RocmNinodes.ResumeAfter",
    category: [PACK, "Resuming", "After"],
    name: "Seconds before a run is saved",
    tooltip: "A shorter run is not saved. 0 saves every run.",
    type: "number",
    attrs: { min: 0, max: 86400 },
    defaultValue: 60,
  },
  resume: {
    id: "RocmNinodes.Resume",
    category: [PACK, "Resuming", "On"],
    name: "Save long runs, so that they can be resumed",
    tooltip:
      "After a crash, a restart or Cancel, a run goes on from its last step. The prompt, its steps and the queue " +
      "stay on the server's disk until the run succeeds, and for 7 days at most.",
    type: "boolean",
    defaultValue: true,
  },
  awake: {
    id: "RocmNinodes.KeepAwake",
    category: [PACK, "Windows", "Awake"],
    name: "Keep the display on during a run",
    tooltip:
      "On Windows, a Strix Halo can slow to a quarter of its speed when the display turns off. This keeps the " +
      "display and the computer awake while the ROCm nodes work. It does nothing on other systems.",
    type: "boolean",
    defaultValue: true,
  },
  speed: {
    id: "RocmNinodes.ForecastSpeed",
    category: [PACK, "Forecast steps", "Speed"],
    name: "Speed of forecast steps",
    tooltip: "How many times faster to sample. Higher is faster, and further from the exact picture.",
    type: "slider",
    attrs: { min: 1, max: 6, step: 0.5 },
    defaultValue: 2,
  },
  forecast: {
    id: "RocmNinodes.Forecast",
    category: [PACK, "Forecast steps", "On"],
    name: "Forecast steps in every workflow (approximate)",
    tooltip:
      "The model runs on some steps, and the others are forecast. The picture is close to the full run's, and " +
      "not the same. A ROCm Forecast Steps node that you place keeps its own speed.",
    type: "boolean",
    defaultValue: false,
  },
  precision: {
    id: "RocmNinodes.SwitchPrecision",
    category: [PACK, "Switch", "Precision"],
    name: "VAE precision with the switch",
    tooltip: "Choose what the self-test advises. auto suits nearly everyone. mixed is nearly exact.",
    type: "combo",
    options: ["auto", "fp32", "mixed"],
    defaultValue: "auto",
  },
  on: {
    id: "RocmNinodes.Switch",
    category: [PACK, "Switch", "On"],
    name: "Use the ROCm nodes in every workflow",
    tooltip:
      "Stock loaders, samplers and VAE nodes do the work of their ROCm twins, for everyone who uses this server. " +
      "Your workflows, and what your pictures say about them, stay as they are.",
    type: "boolean",
    defaultValue: false,
  },
};
let server; // its last answer; until there is one, a change is only ComfyUI restoring its copy

async function mirror() {
  server = await call("/rocm-ninodes/switch");
  for (const [field, { id }] of Object.entries(SETTINGS)) await app.extensionManager.setting.set(id, server[field]);
}

async function change(field, value) {
  if (!server || server[field] === value) return;
  const saved = server[field];
  server[field] = value;
  try {
    await call("/rocm-ninodes/switch", { [field]: value });
  } catch (error) {
    tell("warn", `The setting was not changed. ${error.message}`);
    server[field] = saved;
    // This shows the saved value at once, also where ComfyUI then fails to store its copy.
    await app.extensionManager.setting.set(SETTINGS[field].id, saved).catch(console.warn);
  }
}

app.registerExtension({
  name: "rocm-ninodes.switch",
  settings: Object.entries(SETTINGS).map(([field, entry]) => ({ ...entry, onChange: (value) => change(field, value) })),
  async setup() {
    // Another browser may have changed them meanwhile, and so may a restart with other variables.
    window.addEventListener("focus", () => mirror().catch(console.warn));
    api.addEventListener("reconnected", () => mirror().catch(console.warn));
    await mirror();
  },
});
