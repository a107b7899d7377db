// Shows the text of a ROCm Report node inside the node.
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "rocm-ninodes.report",
  nodeCreated(node) {
    if (node.comfyClass !== "NinodesReport") return;
    const text = document.createElement("textarea");
    text.className = "comfy-multiline-input ninodes-report";
    text.readOnly = true;
    text.placeholder = "Run the workflow to see the report.";
    const widget = node.addDOMWidget("report", "textarea", text, { serialize: false, getMinHeight: () => 160 });
    widget.serialize = false;

    const previous = node.onExecuted;
    node.onExecuted = function (output) {
      previous?.apply(this, arguments);
      text.value = (output?.text ?? []).join("\n");
    };
  },
});
