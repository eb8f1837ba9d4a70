// DOM construction and the status line. Text is inserted only as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function setText(id, text) {
  byId(id).textContent = text;
}

/** Sets the status line in the footer. `level` is "saved", "warning" or "error". */
export function showMessage(text, level = "") {
  setText("message", text);
  byId("message").className = level;
}

/** Keeps the message, which may say that the input before this one was saved. */
export function appendToMessage(text) {
  const { textContent, className } = byId("message");
  if (textContent.endsWith(text)) return;
  showMessage(`${textContent} ${text}`.trim(), className === "error" ? "error" : "warning");
}
