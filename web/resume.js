// Offers the runs that a crash or a restart has interrupted. Nothing runs by itself: the prompt may be what crashed.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { PACK, button, call, complain, paragraph, showNotice, tell } from "./common.js";
import { workflowOf } from "./tabs.js";

const PATH = "/rocm-ninodes/resume";
const offers = new Map(); // the notice of each run

const nameOf = (run) => `${workflowOf(run)?.filename ?? "A workflow"}, ${new Date(1000 * run.saved).toLocaleString()}`;
const waiting = (count) => `${count === 1 ? "1 prompt was" : `${count || "No"} prompts were`} waiting.`;

function place({ sampler, step, steps }) {
  if (!sampler) return "before its first step";
  return step < steps ? `in "${sampler}", after step ${step} of ${steps}` : `after "${sampler}" had done all its steps`;
}

function withdraw(run) {
  offers.get(run.id)?.remove();
  offers.delete(run.id);
}

async function resume(run) {
  const { prompt_ids: queued, problems } = await call(`${PATH}/${run.id}`, { client_id: api.clientId });
  withdraw(run);
  tell("info", `${nameOf(run)}: ${queued.length === 1 ? "1 prompt is" : `${queued.length} prompts are`} queued again.`);
  for (const sentence of problems) tell("warn", sentence);
}

async function discard(run) {
  await call(`${PATH}/${run.id}/discard`, {});
  withdraw(run);
}

function offer(run) {
  const what = run.has_prompt ? `A run was interrupted ${place(run)}.` : "The queue was interrupted.";
  const content = [paragraph(nameOf(run), "ninodes-small"), paragraph(what), paragraph(waiting(run.waiting))];
  if (run.has_prompt && run.starts_again) content.push(paragraph(`That sampler will start again, because ${run.starts_again}.`));
  const actions = [
    button("Resume", () => resume(run).catch(complain), "ninodes-main"),
    button("Discard", () => discard(run).catch(complain)),
  ];
  offers.set(run.id, showNotice(`resume ${run.id}`, content, actions));
}

async function offerInterrupted() {
  const { runs } = await call(PATH);
  for (const id of [...offers.keys()]) withdraw({ id });
  runs.filter((run) => run.ending === "interrupted").slice(0, 3).forEach(offer);
}

async function resumeTheLast() {
  const [last] = (await call(PATH)).runs;
  if (last) return resume(last);
  tell("info", "There is no run to resume. Only long runs are saved, with the switch on or with a ROCm sampler.");
}

app.registerExtension({
  name: "rocm-ninodes.resume",
  commands: [{ id: "RocmNinodes.Resume", label: "Resume the last run", function: () => resumeTheLast().catch(complain) }],
  menuCommands: [{ path: [PACK], commands: ["RocmNinodes.Resume"] }],
  setup() {
    api.addEventListener("reconnected", () => offerInterrupted().catch(console.warn));
    offerInterrupted().catch(console.warn);
  },
});
