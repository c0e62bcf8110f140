// Messages can quote files, shaders and drivers, so all text goes in through `textContent`.

export function find<T extends HTMLElement>(selector: string, kind: new () => T): T {
  const element = document.querySelector(selector);
  if (!(element instanceof kind)) throw new Error(`the page has no ${selector}`);
  return element;
}

export function setText(selector: string, text: string): void {
  find(selector, HTMLElement).textContent = text;
}

/** Shows the element with `text`, or hides it if there is none. */
export function notify(selector: string, text: string): void {
  setText(selector, text);
  find(selector, HTMLElement).hidden = text === "";
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
