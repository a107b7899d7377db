// Shows what a ROCm node has to tell the user, who may never see the console.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { tell } from "./common.js";

app.registerExtension({
  name: "rocm-ninodes.notices",
  setup() {
    api.addEventListener("rocm-ninodes.notice", ({ detail }) => {
      const text = `${detail.text[0].toUpperCase()}${detail.text.slice(1)}`;
      tell(detail.warning ? "warn" : "info", text, window.LiteGraph.registered_node_types[detail.node]?.title);
    });
  },
});
