// Swaps a node, or all nodes, for their twins.
import { app } from "../../scripts/app.js";
import { PACK, allGraphs, complain, tell } from "./common.js";
import { change, convertOpenWorkflow } from "./converting.js";

const PREFIX = "Ninodes";
const WITHOUT_TWIN = /^(Ninodes)?(TuneModel|TuneVAE|ForecastSteps|Report)$/; // whatever another pack calls its nodes
const known = (type) => window.LiteGraph.registered_node_types[type];

/** The editor sets aside the first values of an old blueprint, and puts them back over the user's at each load. */
function dropStaleValues() {
  for (const graph of allGraphs()) {
    for (const node of graph.nodes) {
      const isStale = ({ originalEntry: [source, name] }) => source === "-1" && node.widgets?.some((w) => w.name === name);
      for (const entry of node.properties?.proxyWidgetErrorQuarantine?.filter(isStale) ?? []) delete entry.hostValue;
    }
  }
}

async function swap(toStock, node) {
  change(dropStaleValues);
  const result = await convertOpenWorkflow({ to_stock: toStock, only: node && { graph: node.graph.id, node: node.id } });
  if (!result) return tell("warn", "The workflow changed meanwhile, so nothing was swapped.");
  if (!result.changes.length) return tell("info", "There is nothing to swap in this workflow.");
  const notes = [...result.lost, ...result.left];
  if (notes.length) tell("warn", notes.join("\n"));
  else if (!node) tell("info", `Swapped ${result.changes.length === 1 ? "1 node" : `${result.changes.length} nodes`}.`);
}

const swapping = (toStock, node) => () => swap(toStock, node).catch(complain);

app.registerExtension({
  name: "rocm-ninodes.twins",
  commands: [
    { id: "RocmNinodes.ToRocm", label: "Swap all nodes for their ROCm twins", function: swapping(false) },
    { id: "RocmNinodes.ToStock", label: "Swap all ROCm nodes for stock's", function: swapping(true) },
  ],
  menuCommands: [{ path: [PACK], commands: ["RocmNinodes.ToRocm", "RocmNinodes.ToStock"] }],
  getNodeMenuItems(node) {
    const type = String(node.type);
    const ours = type.startsWith(PREFIX);
    const twin = known(ours ? type.slice(PREFIX.length) : PREFIX + type);
    if (!twin || WITHOUT_TWIN.test(type)) return [];
    return [{ content: ours ? "Swap for stock's node" : "Swap for its ROCm twin", callback: swapping(ours, node) }];
  },
});
