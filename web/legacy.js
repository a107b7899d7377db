// Prepares nodes of the earlier rocm-ninodes pack for Replace All, which copies values unchecked and knows one
// replacement for each type. rocm_ninodes/workflows/legacy.py does the same for `convert` and for prompts.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const PRECISIONS = ["auto", "fp32", "fp16", "bf16"];
const CLIP_INPUTS = ["clip", "strength_clip"];

function withoutClip(node) {
  const linked = node.inputs?.some((input) => CLIP_INPUTS.includes(input.name) && input.link != null);
  if (linked || node.outputs?.[1]?.links?.length) return;
  node.type = "LoraLoaderModelOnly";
  node.inputs = node.inputs?.filter((input) => !CLIP_INPUTS.includes(input.name));
  node.outputs = node.outputs?.slice(0, 1);
  node.widgets_values = node.widgets_values?.slice(0, 2);
}

function* missingNodes(graph) {
  for (const node of graph.nodes ?? []) {
    if (/^ROCM/i.test(node.type) && !window.LiteGraph.registered_node_types[node.type]) yield node;
  }
  for (const subgraph of graph.definitions?.subgraphs ?? []) yield* missingNodes(subgraph);
}

app.registerExtension({
  name: "rocm-ninodes.legacy",
  async beforeConfigureGraph(workflow) {
    const nodes = [...missingNodes(workflow)];
    if (!nodes.length) return;
    const replacements = await (await api.fetchApi("/node_replacements")).json();
    for (const node of nodes) {
      const [replacement] = replacements[node.type] ?? [];
      if (replacement?.new_node_id === "LoraLoader") withoutClip(node);
      const at = replacement?.old_widget_ids?.indexOf("precision_mode") ?? -1;
      const values = node.widgets_values;
      if (at >= 0 && values?.length > at && !PRECISIONS.includes(values[at])) values[at] = PRECISIONS[0];
    }
  },
});
