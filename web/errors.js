// ComfyUI reports a failed node in general words, and keeps the error's own text behind a click or among its details.
// Ours is written for the user, so it is shown above all that, until the next run or another workflow.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { button, element, onWorkflowOpened } from "./common.js";

const OURS = /(^|\.)rocm_ninodes\.errors\.\w+$/;
let shown;
const dismiss = () => shown?.remove();

app.registerExtension({
  name: "rocm-ninodes.errors",
  setup() {
    onWorkflowOpened(dismiss);
    api.addEventListener("execution_start", dismiss);
    api.addEventListener("execution_error", ({ detail }) => {
      if (!OURS.test(detail.exception_type ?? "")) return;
      dismiss();
      const title = window.LiteGraph.registered_node_types[detail.node_type]?.title ?? detail.node_type;
      const sentence = element("p", {}, detail.exception_message.trim());
      const parts = [sentence, button("Close", dismiss), element("small", {}, `${title} has stopped.`)];
      shown = document.body.appendChild(element("div", { id: "rocm-ninodes-error", role: "alert" }, ...parts));
    });
  },
});
