// Shows what a ROCm node has to tell the user, who may never see the console.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "rocm-ninodes.notices",
  setup() {
    api.addEventListener("rocm-ninodes.notice", ({ detail }) => {
      app.extensionManager.toast.add({
        severity: detail.warning ? "warn" : "info",
        summary: window.LiteGraph.registered_node_types[detail.node]?.title ?? "ROCm Ninodes",
        detail: `${detail.text[0].toUpperCase()}${detail.text.slice(1)}`,
        life: detail.warning ? 30000 : 15000,
      });
    });
  },
});
