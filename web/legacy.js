// Opens workflows of the earlier rocm-ninodes pack with its nodes replaced, where that pack is not installed.
import { app } from "../../scripts/app.js";
import { call, complain, element, paragraph, rootGraph, showNotice } from "./common.js";
import { convertOpenWorkflow } from "./converting.js";

const OLD = /^ROCM/i;
const DISPLAY_OUTPUTS = 8;
const standIns = new Set();
let isUpgrading = false;

function hasOldNodes(graph) {
  const missing = (type) => standIns.has(type) || (OLD.test(type) && !window.LiteGraph.registered_node_types[type]);
  return graph.nodes?.some((node) => missing(node.type)) || graph.definitions?.subgraphs?.some(hasOldNodes);
}

/**
 * The editor opens a file in the API format without asking any extension, and loses what an unknown node holds.
 * So each old name is a hidden node that takes the old values and links, until the server has converted it.
 */
function registerStandIn(old, { title, node: successor, widgets, sockets, outputs }) {
  const { LiteGraph } = window;
  const Successor = LiteGraph.registered_node_types[successor];

  class StandIn extends LiteGraph.LGraphNode {
    static title = title;

    constructor() {
      super(title);
      this.comfyClass = old;
      this.serialize_widgets = true;
      const typeOf = (name) => Successor.nodeData.inputs[name]?.type ?? "*";
      for (const name of sockets) this.addInput(name, typeOf(name));
      for (const name of widgets) {
        this.addWidget("text", name, Successor.nodeData.inputs[name]?.default ?? "", () => {});
        this.addInput(name, typeOf(name), { widget: { name } });
      }
      for (let slot = 0; slot < (outputs ?? DISPLAY_OUTPUTS); slot++) {
        const { name = "text", type = "*" } = Successor?.nodeData.outputs[slot] ?? {};
        this.addOutput(name, type);
      }
    }

    onAdded() {
      if (!isUpgrading) setTimeout(upgrade); // once the file's links are made
      isUpgrading = true;
    }
  }
  LiteGraph.registerNodeType(old, StandIn);
  Object.defineProperty(StandIn, "skip_list", { value: true });
  standIns.add(old);
}

async function upgrade() {
  try {
    let result;
    while (!result && hasOldNodes(rootGraph().serialize())) result = await convertOpenWorkflow({ only: "legacy" });
    if (result) announce(result);
  } catch (error) {
    complain(error);
  } finally {
    isUpgrading = false;
  }
}

/** What needs a look comes first. */
function announce({ changes, lost, left }) {
  const lines = [...left, ...lost, ...changes.filter((line) => !lost.includes(line))];
  const list = element("ul", {}, ...lines.map((line) => element("li", {}, `${line}.`)));
  if (lines.length) showNotice("legacy", [paragraph("This workflow was made with the earlier rocm-ninodes pack."), list]);
}

app.registerExtension({
  name: "rocm-ninodes.legacy",
  async registerCustomNodes() {
    for (const [old, form] of Object.entries(await call("/rocm-ninodes/legacy"))) registerStandIn(old, form);
  },
  async beforeConfigureGraph(workflow) {
    if (!hasOldNodes(workflow)) return;
    const result = await call("/rocm-ninodes/convert", { workflow, only: "legacy" });
    Object.assign(workflow, result.workflow);
    announce(result);
  },
});
