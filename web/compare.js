// Compare with stock. The server plans the runs and judges them; they go through ComfyUI's queue like any others.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { PACK, button, call, copyButton, element, openDialog, paragraph } from "./common.js";

const TITLE = "Compare with stock";
const SIDES = { stock: "Stock", ours: "ROCm" };
const POLL_MILLISECONDS = 400;

export function askToCompare() {
  if (document.querySelector(".ninodes-dialog[open]")) return;
  const modal = openDialog(TITLE);
  const start = (timed) => () => compare(modal, timed);
  const words = [
    "This runs the open workflow more than once, with one seed: first with stock's nodes, then with the ROCm nodes.",
    "Each side runs once to warm up, and then for the timing. The workflow's save nodes are left out.",
    "Quick takes 4 runs in all. Careful takes 8, and can tell a small gain from chance. You can cancel at any time.",
  ];
  const choices = [button("Quick: 4 runs", start(1)), button("Careful: 8 runs", start(3), "ninodes-main")];
  modal.show(words.map((text) => paragraph(text)), [button("Cancel", modal.close), ...choices]);
}

async function compare({ dialog, show, close }, timed) {
  const [status, bar, jobs] = [paragraph("Starting."), element("progress"), []];
  show([status, bar], [button("Cancel", close)]);
  let id;
  // The server ends whatever is left of the comparison, and nobody else's run. This request outlives its page.
  const end = () => `/rocm-ninodes/compare/${id}/end`;
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: "{}", keepalive: true };
  const leave = () => fetch(api.apiURL(end()), request);
  window.addEventListener("pagehide", leave);
  try {
    const { output: prompt } = await app.graphToPrompt();
    const plan = await call("/rocm-ninodes/compare", { prompt, timed });
    id = plan.id;
    // All at once, so that no other run comes between them and unloads the models.
    for (const run of plan.runs) {
      if (!dialog.open) return;
      const answer = await call("/prompt", { prompt: run.prompt, client_id: api.clientId });
      jobs.push(answer.prompt_id);
      const [refused] = Object.values(answer.node_errors ?? {});
      if (refused) throw new Error(`${refused.class_type}: ${refused.errors[0].message}. ${refused.errors[0].details}`);
    }
    for (const [index, run] of plan.runs.entries()) {
      const purpose = index % (timed + 1) ? "timed" : "warming up";
      status.textContent = `Run ${index + 1} of ${jobs.length}: ${SIDES[run.side]}, ${purpose}.`;
      Object.assign(bar, { max: jobs.length, value: index });
      await finished(jobs[index], dialog, SIDES[run.side]);
      if (!dialog.open) return;
    }
    const result = await call(`/rocm-ninodes/compare/${id}`);
    show(shown(result), [copyButton(result.text), button("Close", close)]);
  } catch (error) {
    show([paragraph(error.message, "ninodes-verdict")], [button("Close", close)]);
  } finally {
    window.removeEventListener("pagehide", leave);
    if (id) await call(end(), {}).catch(console.warn);
  }
}

/** Waits for one run, or until the dialog is closed. Throws if the run does not end well. */
async function finished(job, dialog, side) {
  while (dialog.open) {
    const queue = await call("/queue");
    if ([...queue.queue_running, ...queue.queue_pending].some((each) => each[1] === job)) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
      continue;
    }
    const status = (await call(`/history/${job}`))[job]?.status;
    if (status?.completed) return;
    const failure = status?.messages.find(([name]) => name === "execution_error")?.[1];
    throw new Error(failure ? `The ${side} run failed: ${failure.exception_message}` : "The comparison was cancelled.");
  }
}

function shown(result) {
  const row = (tag) => (cells) => element("tr", {}, ...cells.map((text) => element(tag, {}, text)));
  const figure = (names) => ([side, label]) => {
    const src = api.apiURL(`/view?${new URLSearchParams({ filename: names[side], type: "temp" })}`);
    return element("figure", {}, element("img", { src, alt: `The ${label} result` }), element("figcaption", {}, label));
  };
  const pair = (names) => element("div", { className: "ninodes-pair" }, ...Object.entries(SIDES).map(figure(names)));
  return [
    paragraph(result.verdict, "ninodes-verdict"),
    ...result.pictures.map(pair),
    paragraph(result.difference),
    element("table", {}, row("th")(result.header), ...result.rows.map(row("td"))),
    paragraph(result.method, "ninodes-small"),
  ];
}

app.registerExtension({
  name: "rocm-ninodes.compare",
  commands: [{ id: "RocmNinodes.Compare", label: TITLE, function: askToCompare }],
  menuCommands: [{ path: [PACK], commands: ["RocmNinodes.Compare"] }],
  getCanvasMenuItems: () => [{ content: `ROCm: ${TITLE.toLowerCase()}`, callback: askToCompare }],
});
