// Shows the text of a ROCm Report node inside the node. The text is kept for the browser tab and not in the workflow,
// so it survives a reload, a switch of workflows and an undo, and is in no picture that the user shares.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const TYPE = "NinodesReport";
const PLACEHOLDER = "Run the workflow to see the report.";

// Within a subgraph, an id is a path such as "12:3".
const key = (workflow, id) => `rocm-ninodes.report:${workflow}:${String(id).split(":").at(-1)}`;
const root = () => app.rootGraph ?? app.graph;

function reports() {
  const graphs = [root(), ...(root().subgraphs?.values() ?? [])];
  return graphs.flatMap((graph) => graph.nodes).filter((node) => node.type === TYPE);
}

function show(node) {
  const widget = node.widgets.find((each) => each.name === "report");
  widget.value = sessionStorage.getItem(key((node.graph.rootGraph ?? node.graph).id, node.id)) ?? "";
}

function store(workflow, id, text) {
  sessionStorage.setItem(key(workflow, id), text);
  reports().forEach(show);
}

app.registerExtension({
  name: "rocm-ninodes.report",
  setup() {
    let started;
    api.addEventListener("execution_start", () => (started = root().id));
    api.addEventListener("executed", ({ detail: { node, output } }) => {
      if (output?.workflow && output.text) store(output.workflow[0] ?? started, node, output.text.join("\n"));
    });
    for (const event of ["execution_error", "execution_interrupted"]) {
      api.addEventListener(event, () => {
        if (started !== root().id) return;
        for (const node of reports()) store(started, node.id, "The last run did not finish, so there is no report.");
      });
    }
  },
  nodeCreated(node) {
    if (node.comfyClass !== TYPE) return;
    const options = { multiline: true, placeholder: PLACEHOLDER };
    const { widget } = app.widgets.STRING(node, "report", ["STRING", options], app);
    widget.serialize = false; // keeps it out of the workflow, as the option keeps it out of the prompt
    Object.assign(widget.options, { ...options, serialize: false, read_only: true, getMinHeight: () => 200 });
    widget.element.readOnly = true;
    widget.element.style.font = "13px sans-serif";
    widget.element.classList.add("ninodes-report");
    node.setSize([560, 460]);

    const previous = node.onAdded;
    node.onAdded = function () {
      previous?.apply(this, arguments);
      show(this);
    };
  },
});
