// The self-test, for owners who never open a terminal. The server runs it in a process of its own.
import { app } from "../../scripts/app.js";
import { PACK, button, call, complain, copyButton, element, openDialog, paragraph } from "./common.js";

const TITLE = "ROCm self-test";
const PATH = "/rocm-ninodes/selftest";
const POLL_MILLISECONDS = 250;

async function ask() {
  const state = await call(PATH);
  if (document.querySelector(".ninodes-dialog[open]")) return;
  const modal = openDialog(TITLE);
  if ("done" in state) return follow(modal); // it was started before a reload, or in another window
  const words = [
    "This checks that ROCm Ninodes calculates rightly on your GPU, and times it. It needs no model.",
    "It takes about two minutes. Leave the computer to itself meanwhile, and queue no workflow.",
  ];
  const last = state.result ? [button("Show the last result", () => showResult(modal, state.result))] : [];
  const start = button("Start", () => follow(modal, {}), "ninodes-main");
  modal.show(words.map((text) => paragraph(text)), [...last, button("Cancel", modal.close), start]);
}

/** Shows the progress. With a `request`, the self-test is started first. */
async function follow(modal, request) {
  const status = paragraph("Starting.");
  const bar = element("progress");
  let isCancelled = false;
  modal.show([status, bar], [button("Cancel", () => (isCancelled = true))]);
  try {
    let state = await call(PATH, request);
    while ("done" in state) {
      if (isCancelled || !modal.dialog.open) await call(`${PATH}/end`, {});
      if (state.done) {
        status.textContent = `${state.done} of ${state.total} checks are done. Now: ${state.check}`;
        Object.assign(bar, { max: state.total, value: state.done });
      }
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
      state = await call(PATH);
    }
    if (state.error || !state.result) throw new Error(state.error ?? "ComfyUI was restarted, so the self-test stopped.");
    showResult(modal, state.result);
  } catch (error) {
    modal.show([paragraph(error.message, "ninodes-verdict")], [button("Close", modal.close)]);
  }
}

function showResult({ show, close }, { verdict: [first, ...others], date, text, file, form }) {
  const place = form
    ? element("a", { href: form, target: "_blank", rel: "noreferrer" }, "this form on GitHub")
    : "a new issue, on the page that you installed ROCm Ninodes from";
  const sending = element("p", {}, 'To send your figures, choose "Copy as text", and paste them into ', place, ".");
  const figures = element("pre", { className: "ninodes-figures" }, text);
  show(
    [
      paragraph(first, "ninodes-verdict"),
      ...others.map((sentence) => paragraph(sentence)),
      sending,
      paragraph(`Measured on ${date}, and saved as ${file}`, "ninodes-small"),
      element("details", {}, element("summary", {}, "The figures"), figures),
    ],
    [copyButton(text), button("Close", close)],
  );
}

app.registerExtension({
  name: "rocm-ninodes.selftest",
  commands: [{ id: "RocmNinodes.Selftest", label: "Run the self-test", function: () => ask().catch(complain) }],
  menuCommands: [{ path: [PACK], commands: ["RocmNinodes.Selftest"] }],
});
