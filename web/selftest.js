// The self-test, for owners who never open a terminal. The server runs it in a process of its own.
import { app } from "../../scripts/app.js";
import { PACK, button, call, copyButton, element, openDialog } from "./common.js";

const TITLE = "ROCm self-test";
const PATH = "/rocm-ninodes/selftest";
const POLL_MILLISECONDS = 500;
const paragraph = (text, className = "") => element("p", { className }, text);

function ask() {
  if (document.querySelector(".ninodes-dialog")) return;
  const modal = openDialog(TITLE);
  const words = [
    "This checks that ROCm Ninodes calculates rightly on your GPU, and times it. It needs no model.",
    "It takes about two minutes. Leave the computer to itself meanwhile, and queue no workflow.",
  ];
  modal.show(words.map((text) => paragraph(text)), [button("Cancel", modal.close), button("Start", () => run(modal), "ninodes-main")]);
}

async function run({ dialog, show, close }) {
  const [status, bar] = [paragraph("Starting."), element("progress")];
  show([status, bar], [button("Cancel", close)]);
  try {
    let state = await call(PATH, {});
    while ("done" in state) {
      if (!dialog.open) return await call(`${PATH}/end`, {});
      if (state.done) {
        status.textContent = `${state.done} of ${state.total} checks are done. Now: ${state.check}`;
        Object.assign(bar, { max: state.total, value: state.done });
      }
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
      state = await call(PATH);
    }
    if (state.error) throw new Error(state.error);
    const [first, ...others] = state.verdict;
    const sending = `To send your figures, copy them and paste them into an issue. They are also saved as ${state.file}`;
    const details = element("details", {}, element("summary", {}, "The figures"), element("pre", { className: "ninodes-figures" }, state.text));
    show(
      [paragraph(first, "ninodes-verdict"), ...others.map((text) => paragraph(text)), paragraph(sending, "ninodes-small"), details],
      [copyButton(state.text), button("Close", close)],
    );
  } catch (error) {
    show([paragraph(error.message, "ninodes-verdict")], [button("Close", close)]);
  }
}

app.registerExtension({
  name: "rocm-ninodes.selftest",
  commands: [{ id: "RocmNinodes.Selftest", label: "Run the self-test", function: ask }],
  menuCommands: [{ path: [PACK], commands: ["RocmNinodes.Selftest"] }],
});
