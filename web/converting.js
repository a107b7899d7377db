// Converts the open workflow in place. The server does the work, with the code of `convert`.
import { app } from "../../scripts/app.js";
import { activeWorkflow, allGraphs, call, rootGraph } from "./common.js";

const contents = ({ nodes, links, definitions }) => JSON.stringify([nodes, links, definitions]);
const allNodes = () => allGraphs().flatMap((graph) => graph.nodes);
const identity = (node) => `${node.graph.id} ${node.id} ${node.type}`;

/** One step to undo. */
export function change(action) {
  app.canvas.emitBeforeChange();
  try {
    action();
  } finally {
    app.canvas.emitAfterChange();
  }
}

/** Returns the server's answer, or nothing if the workflow has changed meanwhile and was left alone. */
export async function convertOpenWorkflow(options) {
  const workflow = activeWorkflow();
  const before = rootGraph().serialize();
  const result = await call("/rocm-ninodes/convert", { workflow: before, ...options });
  if (activeWorkflow() !== workflow || contents(rootGraph().serialize()) !== contents(before)) return;
  if (!result.changes.length) return result;
  const shown = app.canvas.graph.id;
  const unchanged = new Set(allNodes().map(identity));
  change(() => {
    rootGraph().configure(result.workflow);
    app.canvas.setGraph(rootGraph().subgraphs?.get(shown) ?? rootGraph());
    for (const node of allNodes()) if (!unchanged.has(identity(node))) makeRoom(node);
  });
  return result;
}

/** For a longer title and more inputs. */
function makeRoom(node) {
  const needed = node.computeSize();
  node.setSize([Math.max(node.size[0], needed[0]), Math.max(node.size[1], needed[1])]);
}
