// Opens workflows of the earlier rocm-ninodes pack with its nodes replaced, where that pack is not installed.
import { app } from "../../scripts/app.js";
import { call, tell } from "./common.js";

const OLD = /^ROCM/i;
const PRECISIONS = ["auto", "fp32", "fp16", "bf16"]; // as in workflows/legacy.py: the old "mixed" was not ours
const OPENING = "This workflow has nodes of the earlier rocm-ninodes pack.";
const MOST_OUTPUTS = 8;
const aliases = new Set();
const lines = [];

function hasOldNodes(graph) {
  const missing = (type) => aliases.has(type) || (OLD.test(type) && !window.LiteGraph.registered_node_types[type]);
  return graph.nodes?.some((node) => missing(node.type)) || graph.definitions?.subgraphs?.some(hasOldNodes);
}

/**
 * The editor opens a file in the API format without asking any extension, and drops each node that it does not know.
 * So each old name is known, hidden, and makes the node that replaces it.
 */
function registerAlias(old, { new_node_id: successor, input_mapping: inputs }) {
  const { LiteGraph } = window;
  const Successor = LiteGraph.registered_node_types[successor];
  if (!Successor || LiteGraph.registered_node_types[old]) return;

  class Alias extends Successor {
    onAdded(...given) {
      super.onAdded?.(...given);
      // Stock has two nodes for the old LoRA loader. The server picks one by its links, at a run or the next opening.
      if (successor === "LoraLoader") this.comfyClass = old;
      else this.type = successor;
      queueMicrotask(() => note(`"${this.title}" is now ${Successor.title}`));
      for (const { old_id, new_id } of inputs.filter((each) => each.old_id !== each.new_id)) {
        const widget = this.widgets.find((each) => each.name === new_id);
        const callback = (value) => PRECISIONS.includes(value) && (widget.value = value);
        const receiver = this.addWidget("text", old_id, "", callback, { serialize: false });
        queueMicrotask(() => this.removeWidget(receiver));
      }
    }
  }
  register(old, Alias);
}

/** One that only gave text for a person goes again once its links are made, with the nodes that only showed that. */
function registerDisplay(old) {
  class Display extends window.LiteGraph.LGraphNode {
    onAdded(graph) {
      for (let slot = 0; slot < MOST_OUTPUTS; slot++) this.addOutput("text", "*");
      queueMicrotask(() => {
        const readers = this.outputs.flatMap((_, slot) => this.getOutputNodes(slot) ?? []);
        graph.remove(this);
        const idle = readers.filter((node) => !node.isAnyOutputConnected() && node.inputs.every((input) => !input.link));
        for (const node of idle) graph.remove(node);
        for (const node of [this, ...idle]) note(`"${node.title}" is removed`);
      });
    }
  }
  if (!window.LiteGraph.registered_node_types[old]) register(old, Display);
}

function register(old, kind) {
  window.LiteGraph.registerNodeType(old, kind);
  Object.defineProperty(kind, "skip_list", { value: true });
  aliases.add(old);
}

/** All lines of one opening make one notice. */
function note(line) {
  if (!lines.length) setTimeout(() => tell("info", [OPENING, ...lines.splice(0)].join("\n")));
  lines.push(line);
}

app.registerExtension({
  name: "rocm-ninodes.legacy",
  async registerCustomNodes() {
    for (const [old, [replacement]] of Object.entries(await call("/node_replacements"))) {
      if (OLD.test(old) && /^(Ninodes|LoraLoader$)/.test(replacement.new_node_id)) registerAlias(old, replacement);
    }
    for (const old of await call("/rocm-ninodes/displays")) registerDisplay(old);
  },
  async beforeConfigureGraph(workflow) {
    if (!hasOldNodes(workflow)) return;
    const result = await call("/rocm-ninodes/convert", { workflow, only: "legacy" });
    Object.assign(workflow, result.workflow);
    for (const line of [...result.changes, ...result.left]) note(line);
  },
});
