// ComfyUI reports a failed node in general words, and keeps the error's own text behind a click or among its details.
// Ours is written for the user, so it is shown above all that, until it is closed or the next run starts.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const OURS = /(^|\.)rocm_ninodes\.errors\.\w+$/;

function element(tag, text, style) {
  const made = document.createElement(tag);
  made.textContent = text;
  Object.assign(made.style, style);
  return made;
}

function banner(title, sentence) {
  const box = element("div", "", {
    position: "fixed",
    inset: "12px 0 auto",
    margin: "0 auto",
    zIndex: 2147483647,
    boxSizing: "border-box",
    width: "min(720px, 92vw)",
    maxHeight: "40vh",
    overflow: "auto",
    padding: "14px 18px",
    border: "2px solid #e5484d",
    borderRadius: "8px",
    background: "var(--comfy-menu-bg, #222)",
    color: "var(--fg-color, #fff)",
    font: "16px/1.4 sans-serif",
    pointerEvents: "auto",
    userSelect: "text",
  });
  box.id = "rocm-ninodes-error";
  box.setAttribute("role", "alert");
  const close = element("button", "Close", { float: "right", marginLeft: "12px", cursor: "pointer" });
  close.onclick = () => box.remove();
  box.append(
    element("p", sentence, { margin: "0 0 8px", overflowWrap: "anywhere" }),
    close,
    element("small", `${title} has stopped.`, { opacity: 0.75 }),
  );
  return box;
}

app.registerExtension({
  name: "rocm-ninodes.errors",
  setup() {
    let shown;
    api.addEventListener("execution_start", () => shown?.remove());
    api.addEventListener("execution_error", ({ detail }) => {
      if (!OURS.test(detail.exception_type ?? "")) return;
      shown?.remove();
      const title = window.LiteGraph.registered_node_types[detail.node_type]?.title ?? detail.node_type;
      shown = document.body.appendChild(banner(title, detail.exception_message.trim()));
    });
  },
});
