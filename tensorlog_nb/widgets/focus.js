// Keeps kernel updates from disturbing keyboard input. `listen` receives only this widget's events.

// Ignore writes to the index box while it is edited, and show the model's value afterwards.
function protectIndexBox(boxModel, listen) {
  const { get } = Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, "value");

  function handleEvent({ type, key, target }) {
    if (!target.matches(".tl-index input")) return;
    if (type === "change" || type === "focusout") delete target.value;
    if (type === "focusout") target.value = boxModel.get("value");
    // The browser fires no change event if the typed text equals the text at focus time.
    else if (key === "Enter") target.dispatchEvent(new Event("change", { bubbles: true }));
    else if (type !== "change") {
      Object.defineProperty(target, "value", { configurable: true, get, set() {} });
    }
  }

  for (const type of ["focusin", "pointerdown", "keydown", "input", "change", "focusout"]) {
    listen(type, handleEvent);
  }
}

// When the focused control is replaced, focus its successor, or else the viewport.
function preserveFocus(getRoot, viewport, signal) {
  let [focused, isRestoring] = [null, false];
  const observer = new MutationObserver(restoreFocus);

  function trackFocus({ target }) {
    if (isRestoring) return;
    focused = getRoot()?.contains(target) ? target.closest("button, input, select") : null;
    if (focused) observer.observe(getRoot(), { childList: true, subtree: true });
    else observer.disconnect();
  }

  function restoreFocus() {
    if (![document.body, viewport].includes(document.activeElement)) return;
    const isSuccessor = (button) =>
      button.className === focused.className && button.textContent === focused.textContent;
    const buttons = [...(getRoot()?.querySelectorAll("button") ?? [])];
    const target = focused.isConnected ? focused : (buttons.find(isSuccessor) ?? viewport);
    isRestoring = true;
    target.focus({ preventScroll: true });
    isRestoring = false;
  }

  for (const type of ["focusin", "pointerdown"]) {
    window.addEventListener(type, trackFocus, { capture: true, signal });
  }
  signal.addEventListener("abort", () => observer.disconnect());
}
