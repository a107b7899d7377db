// Opens workflows of the earlier rocm-ninodes pack with its nodes replaced, where that pack is not installed.
import { app } from "../../scripts/app.js";
import { call, tell } from "./common.js";

const OLD = /^ROCM/i;
const PRECISIONS = ["auto", "fp32", "fp16", "bf16"]; // as in workflows/legacy.py: the old "mixed" was not ours
const aliases = new Set();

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
      for (const { old_id, new_id } of inputs.filter((each) => each.old_id !== each.new_id)) {
        const widget = this.widgets.find((each) => each.name === new_id);
        const callback = (value) => PRECISIONS.includes(value) && (widget.value = value);
        const receiver = { name: old_id, type: "hidden", hidden: true, serialize: false, options: {}, callback };
        this.widgets.push(receiver);
        queueMicrotask(() => this.widgets.splice(this.widgets.findIndex((each) => each.name === old_id), 1));
      }
    }
  }
  LiteGraph.registerNodeType(old, Alias);
  Object.defineProperty(Alias, "skip_list", { value: true });
  aliases.add(old);
}

app.registerExtension({
  name: "rocm-ninodes.legacy",
  async registerCustomNodes() {
    for (const [old, [replacement]] of Object.entries(await call("/node_replacements"))) {
      if (OLD.test(old) && /^(Ninodes|LoraLoader$)/.test(replacement.new_node_id)) registerAlias(old, replacement);
    }
  },
  async beforeConfigureGraph(workflow) {
    if (!hasOldNodes(workflow)) return;
    const result = await call("/rocm-ninodes/convert", { workflow, only: "legacy" });
    if (!result.changes.length) return;
    Object.assign(workflow, result.workflow);
    tell("info", ["Nodes of the earlier rocm-ninodes pack were replaced.", ...result.changes].join("\n"));
  },
});
