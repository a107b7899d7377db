// Fetches the report of each of this editor's runs, also of those that ended while its page was loading.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { call, tell } from "./common.js";
import { workflowOf } from "./tabs.js";

const LAST = "rocm-ninodes.last-run";
const listeners = [];
let introduced;
let work = Promise.resolve(); // one run after the other, so that the latest comes last

export const onReport = (listener) => listeners.push(listener);
export const lastReport = () => JSON.parse(sessionStorage.getItem(LAST));
const inTurn = (task) => (work = work.then(task).catch(console.warn));

/** The server sends progress and notices of its own only to clients that can show them. */
function introduce() {
  if (!api.clientId || introduced === api.clientId) return;
  introduced = api.clientId;
  inTurn(async () => {
    const { ended, changes } = await call("/rocm-ninodes/editor", { client: api.clientId });
    for (const sentence of changes) tell("warn", sentence);
    for (const id of ended.slice(ended.indexOf(lastReport()?.id) + 1)) await conclude(id);
  });
}

async function conclude(id) {
  const answer = await call(`/rocm-ninodes/report/${encodeURIComponent(id)}?editor`);
  if (!answer) return;
  const workflow = workflowOf(answer);
  const report = { ...answer, id, path: workflow?.path, name: workflow?.filename };
  sessionStorage.setItem(LAST, JSON.stringify(report));
  for (const listener of listeners) listener(report);
}

app.registerExtension({
  name: "rocm-ninodes.runs",
  setup() {
    introduce();
    api.addEventListener("status", introduce);
    api.addEventListener("reconnecting", () => (introduced = undefined));
    for (const ending of ["execution_success", "execution_error", "execution_interrupted"]) {
      api.addEventListener(ending, ({ detail }) => inTurn(() => conclude(detail.prompt_id)));
    }
  },
});
