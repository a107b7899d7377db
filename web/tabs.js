// Finds the tab that a run was queued from, and a node of that run on the canvas.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { activeWorkflow, rootGraph, tell } from "./common.js";

const MOST_QUEUED = 32;
const openWorkflows = () => app.extensionManager.workflow.openWorkflows;
let queued = []; // the latest first

api.addEventListener("promptQueueing", () => {
  const workflow = activeWorkflow();
  queued = [{ workflow, id: rootGraph().id }, ...queued.filter((each) => each.workflow !== workflow)].slice(0, MOST_QUEUED);
});

/** The open workflow of a run, which has its id and perhaps its path. Copies share an id, so the one queued last wins. */
export function workflowOf({ workflow: id, path }) {
  const open = openWorkflows();
  const withId = open.filter((each) => id && each.activeState?.id === id);
  const wasQueued = queued.filter((each) => each.id === id && open.includes(each.workflow)).map((each) => each.workflow);
  const candidates = [...wasQueued, ...withId];
  return candidates.find((each) => each.path === path) ?? candidates[0];
}

/** Goes to the tab of a run. Returns whether it is still there. */
export async function openTabOf(run) {
  const workflow = workflowOf(run);
  if (!workflow) {
    tell("info", "The workflow of that run is not open.");
    return false;
  }
  // The editor offers extensions no way to a tab but the next and the previous.
  const distance = openWorkflows().indexOf(workflow) - openWorkflows().indexOf(activeWorkflow());
  for (let step = 0; step < Math.abs(distance); step++) {
    await app.extensionManager.command.execute(`Workspace.${distance > 0 ? "Next" : "Previous"}OpenedWorkflow`);
  }
  return activeWorkflow() === workflow;
}

/** Selects a node and moves the canvas to it. Within a subgraph, its id is a path such as "12:3". */
export async function showNode(run, id) {
  if (!(await openTabOf(run))) return;
  let node;
  for (const [depth, part] of id.split(":").entries()) node = (depth ? node?.subgraph : rootGraph())?.getNodeById(part);
  if (!node) return tell("info", "That node is no longer in the workflow.");
  if (app.canvas.graph !== node.graph) app.canvas.setGraph(node.graph);
  // The editor first restores the view that it had of this graph.
  for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
  app.canvas.selectItems([node]);
  app.canvas.ds.scale = 1;
  app.canvas.centerOnNode(node);
}
