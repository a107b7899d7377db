// What our scripts share. Text always enters the page as text, because titles and file names are strangers' input.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

export const PACK = "ROCm Ninodes";
export const rootGraph = () => app.rootGraph ?? app.graph;
export const allGraphs = () => [rootGraph(), ...(rootGraph().subgraphs?.values() ?? [])];
export const activeWorkflow = () => app.extensionManager.workflow.activeWorkflow;

/** A workflow becomes the active one some time after it is loaded, by an action of the editor's store. */
export function onWorkflowOpened(callback) {
  app.extensionManager.workflow.$onAction(({ name, after }) => name === "openWorkflow" && after(callback), true);
}

document.head.append(element("link", { rel: "stylesheet", href: new URL("ninodes.css", import.meta.url) }));

/** GET a path of the server, or POST a body to it. A refusal is thrown with the server's sentence. */
export async function call(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await api.fetchApi(path, body === undefined ? { cache: "no-store" } : post).catch((cause) => {
    throw new Error("ComfyUI does not answer. Check that it is running, and try again.", { cause });
  });
  const answer = await response.json().catch(() => null);
  if (response.ok) return answer;
  const { error } = answer ?? {};
  const refusal = error?.message ? [error.message, error.details].filter(Boolean).join(": ") : error;
  throw new Error(refusal ?? `The server answered with status ${response.status}.`);
}

export function tell(severity, detail, summary = PACK) {
  app.extensionManager.toast.add({ severity, summary, detail, life: severity === "info" ? 15000 : 30000 });
}

export const complain = (error) => tell("error", error.message);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const paragraph = (text, className = "") => element("p", { className }, text);

/** It ignores the second click of a double click, which may have been meant for the button that was here before. */
export function button(label, action, className = "") {
  return element("button", { className, onclick: (event) => event.detail < 2 && action() }, label);
}

const notices = document.body.appendChild(element("div", { id: "ninodes-notices" }));

/** A message at the foot of the window. It stays until it is dismissed, or another one of its `kind` takes its place. */
export function showNotice(kind, content, actions = []) {
  const notice = element("div", { className: "ninodes-notice", role: "status" });
  notice.dataset.kind = kind;
  notice.append(element("div", {}, ...content), element("footer", {}, ...actions, button("Dismiss", () => notice.remove())));
  for (const earlier of [...notices.children]) if (earlier.dataset.kind === kind) earlier.remove();
  return notices.appendChild(notice);
}

/** A modal window. `show` replaces its content and its buttons. */
export function openDialog(title) {
  const [body, buttons] = [element("div", { className: "ninodes-body" }), element("footer")];
  const dialog = element("dialog", { className: "ninodes-dialog", ariaLabel: title });
  dialog.append(element("h2", {}, title), body, buttons);
  dialog.addEventListener("keydown", (event) => event.stopPropagation()); // or the editor behind it would act on keys
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return {
    dialog,
    close: () => dialog.close(),
    show(content, actions) {
      body.replaceChildren(...content);
      buttons.replaceChildren(...actions);
      actions.at(-1)?.focus({ preventScroll: true });
    },
  };
}

export function copyButton(text) {
  const made = button("Copy as text", async () => {
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      // A server on another computer is usually not a secure origin, and there the clipboard has only this way in.
      const area = element("textarea", { value: text });
      made.after(area);
      area.select();
      if (!document.execCommand("copy")) return; // it stays, selected, for the user to copy
      area.remove();
    }
    made.textContent = "Copied";
  });
  return made;
}
