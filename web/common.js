// What our scripts share. Text always enters the page as text, because titles and file names are strangers' input.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

export const PACK = "ROCm Ninodes";
export const rootGraph = () => app.rootGraph ?? app.graph;
export const activeWorkflow = () => app.extensionManager.workflow.activeWorkflow;

/** A workflow becomes the active one some time after it is loaded, by an action of the editor's store. */
export function onWorkflowOpened(callback) {
  app.extensionManager.workflow.$onAction(({ name, after }) => name === "openWorkflow" && after(callback), true);
}

document.head.append(element("link", { rel: "stylesheet", href: new URL("ninodes.css", import.meta.url) }));

/** GET a path of the server, or POST a body to it. A refusal is thrown with the server's sentence. */
export async function call(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await api.fetchApi(path, body === undefined ? { cache: "no-store" } : post);
  const answer = await response.json().catch(() => null);
  if (response.ok) return answer;
  const { error } = answer ?? {};
  const refusal = error?.message ? [error.message, error.details].filter(Boolean).join(": ") : error;
  throw new Error(refusal ?? `The server answered with status ${response.status}.`);
}

export function tell(severity, detail, summary = PACK) {
  app.extensionManager.toast.add({ severity, summary, detail, life: severity === "info" ? 15000 : 30000 });
}

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (label, onclick, className = "") => element("button", { onclick, className }, label);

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
