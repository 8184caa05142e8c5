// Paints the frames that viewport.py renders, and turns keys, clicks and resizes into commands.

const PROBE_LENGTH = 100;
const MIN_DRAG_PIXELS = 4;
const MAX_HEADING_PIXELS = 60;
const MARGIN_COLUMNS = 5;
const HEAT_MAP = "img[alt='heat map']";
const KEY_HELP = "← → step · Page Up, Page Down: context · Home, End · N: next NaN";
const STALL_NOTICE = "Waiting for the kernel. Input takes effect when the running cell ends.";
const KEY_COMMANDS = {
  ArrowRight: ["step", 1],
  ArrowDown: ["step", 1],
  ArrowLeft: ["step", -1],
  ArrowUp: ["step", -1],
  Home: ["first"],
  End: ["last"],
  PageDown: ["next_context"],
  PageUp: ["previous_context"],
  n: ["next_non_finite"],
  N: ["next_non_finite"],
};

function appendDiv(parent, className, textContent = "") {
  const child = Object.assign(document.createElement("div"), { className, textContent });
  return parent.appendChild(child);
}

// Returns the pointer's [y, x] position in `box`, as fractions in [0, 1).
function getPointerFractions({ clientX, clientY }, box) {
  const fractions = [(clientY - box.top) / box.height, (clientX - box.left) / box.width];
  return fractions.map((fraction) => clamp(fraction, 0, 0.999999));
}

// Changing only the nodes that differ avoids most of the cost of laying out a table.
function patchChildren(target, source) {
  const oldChildren = [...target.childNodes];
  source.childNodes.forEach((child, index) => {
    const oldChild = oldChildren[index];
    if (!oldChild) return target.append(child.cloneNode(true));
    if (oldChild.isEqualNode(child)) return;
    if (oldChild.nodeName !== child.nodeName) return oldChild.replaceWith(child.cloneNode(true));
    if (!child.attributes) return (oldChild.nodeValue = child.nodeValue);
    for (const name of oldChild.getAttributeNames()) {
      if (!child.hasAttribute(name)) oldChild.removeAttribute(name);
    }
    for (const { name, value } of child.attributes) {
      if (oldChild.getAttribute(name) !== value) oldChild.setAttribute(name, value);
    }
    patchChildren(oldChild, child);
  });
  for (const extraChild of oldChildren.slice(source.childNodes.length)) extraChild.remove();
}

// Scrolls to the first NaN or infinity. For a badge in a heading, that includes the heat map below.
function scrollToNonFinite(viewport) {
  const nodes = [...viewport.querySelectorAll("span, td")];
  const findNode = (pattern) => nodes.find((node) => pattern.test(node.textContent));
  const node = findNode(/^([\d,]+ )?NaN$/) ?? findNode(/^([\d,]+ )?[-+−]?inf$/);
  if (!node) return;
  const [box, bounds] = [node.getBoundingClientRect(), viewport.getBoundingClientRect()];
  const block = node.closest(".tensorlog > *");
  const body = block.offsetHeight < MAX_HEADING_PIXELS && block.nextElementSibling;
  const bottom = body ? body.getBoundingClientRect().bottom : box.bottom;
  viewport.scrollTop += Math.min(box.top - bounds.top - 8, Math.max(0, bottom - bounds.bottom + 8));
  viewport.scrollLeft += Math.min(box.left - bounds.left, Math.max(0, box.right - bounds.right + 24));
}

async function render({ model, el }) {
  const getModel = (trait) => model.get(trait) && model.widget_manager.get_model(model.get(trait));
  const [channel, indexBox] = await Promise.all(["channel_id", "index_box_id"].map(getModel));
  const viewport = Object.assign(appendDiv(el, "tl-viewport"), { tabIndex: 0 });
  const readout = appendDiv(el, "tl-readout");
  const stallNotice = appendDiv(el, "tl-stalled tl-hidden", STALL_NOTICE);
  const band = appendDiv(el, "tl-band tl-hidden");
  const probe = appendDiv(el, "tl-probe", "0".repeat(PROBE_LENGTH));
  const client = new KernelClient(channel, paintFrame);
  let [paintedFrame, revealedId, columns, drag] = [null, undefined, 0, null];

  const sendCommand = (...command) => client.queueCommand(paintedFrame?.key ?? [-1, 0], ...command);
  const getRoot = () => el.closest(".tl-application");
  const getMapIndex = (image) => [...viewport.querySelectorAll(HEAT_MAP)].indexOf(image);

  function showReadout(text) {
    readout.textContent = text || (client.kernelState.length ? KEY_HELP : "");
    readout.classList.toggle("tl-keys", !text);
  }

  function paintFrame(readoutText) {
    stallNotice.classList.toggle("tl-hidden", !client.isStalled);
    const frame = client.frames.get(client.predictedRank);
    if (frame && frame !== paintedFrame) {
      patchChildren(viewport, (paintedFrame = frame).content);
      showReadout("");
      const revealId = viewport.querySelector(".tl-reveal")?.title ?? revealedId;
      if (revealId !== revealedId) scrollToNonFinite(viewport);
      revealedId = revealId;
    }
    if (paintedFrame && !client.hasPainted) {
      client.hasPainted = true;
      client.sendRequest();
    }
    if (readoutText) showReadout(readoutText);
  }

  function handleKey(event) {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && key !== "N")) return;
    const searchBox = target.closest(".tl-search");
    const isTyping = target.closest("input, select, .tl-axis, .tl-range");
    if (searchBox && key === "Enter") {
      sendCommand("find", searchBox.matches(".tl-file") ? "file" : "context", target.value);
    } else if (isTyping) return;
    else if (key === "Backspace") sendCommand("zoom_out");
    else if (client.kernelState.length && key in KEY_COMMANDS) sendCommand(...KEY_COMMANDS[key]);
    else return;
    // Jupyter would move to another cell.
    event.preventDefault();
    event.stopPropagation();
  }

  // A control has its own comm, so first flush the queued commands to preserve their order.
  // The request also detects a busy kernel.
  function handleControlInput({ type, target }) {
    if (viewport.contains(target) && !client.isStalled) return;
    const isFlushNeeded = type === "pointerdown" || !client.pendingRequests.length;
    if (isFlushNeeded) client.sendRequest();
  }

  function handlePointerDown(event) {
    const area = event.button === 0 && event.target.closest(`.tl-strip, .tl-chart, ${HEAT_MAP}`);
    if (!area) return;
    const box = area.getBoundingClientRect();
    const kind = area.matches(".tl-strip") ? "seek" : area.matches(".tl-chart") ? "range" : "zoom";
    const start = getPointerFractions(event, box);
    drag = { kind, box, start, frameKey: paintedFrame.key, mapIndex: getMapIndex(area) };
    viewport.setPointerCapture(event.pointerId);
    handlePointerMove(event);
  }

  function handlePointerMove(event) {
    if (drag?.kind === "seek") sendCommand("seek", getPointerFractions(event, drag.box)[1]);
    else if (drag) drawBand(getPointerFractions(event, drag.box));
    else if (event.target.matches(HEAT_MAP)) {
      const fractions = getPointerFractions(event, event.target.getBoundingClientRect());
      client.hoveredPoint = [paintedFrame.key, getMapIndex(event.target), ...fractions];
      client.requestIfNeeded();
    } else showReadout(event.target.closest(".tl-viewport [title]")?.title);
  }

  function drawBand(end) {
    const [{ box, start, kind }, origin] = [drag, el.getBoundingClientRect()];
    const rows = kind === "zoom" ? [start[0], end[0]] : [0, 1];
    const [height, width] = [(rows[1] - rows[0]) * box.height, (end[1] - start[1]) * box.width];
    drag.hasMoved = Math.hypot(height, width) >= MIN_DRAG_PIXELS;
    band.style.top = `${box.top - origin.top + Math.min(...rows) * box.height}px`;
    band.style.left = `${box.left - origin.left + Math.min(start[1], end[1]) * box.width}px`;
    [band.style.height, band.style.width] = [height, width].map((size) => `${Math.abs(size)}px`);
    band.classList.remove("tl-hidden");
  }

  function handlePointerUp(event) {
    const line = event.target.closest(".tl-line");
    if (drag) {
      const { kind, frameKey, start, mapIndex, hasMoved } = drag;
      const end = getPointerFractions(event, drag.box);
      if (kind === "range") client.queueCommand(frameKey, kind, start[1], end[1]);
      if (kind === "zoom" && hasMoved) client.queueCommand(frameKey, kind, mapIndex, start, end);
    } else if (line && getSelection().isCollapsed) {
      sendCommand("line", Number(line.lastChild.previousSibling.textContent));
    }
  }

  function endDrag() {
    drag = null;
    band.classList.add("tl-hidden");
  }

  const controller = new AbortController();
  const { signal } = controller;
  const listenToViewport = (type, listener) => viewport.addEventListener(type, listener, { signal });
  // Jupyter handles keys on the document, so capture them on the window.
  const listenToWidget = (type, listener) =>
    window.addEventListener(type, (event) => getRoot()?.contains(event.target) && listener(event), {
      capture: true,
      signal,
    });
  listenToWidget("keydown", handleKey);
  for (const type of ["pointerdown", "click", "input"]) listenToWidget(type, handleControlInput);
  listenToViewport("pointerdown", handlePointerDown);
  listenToViewport("pointermove", handlePointerMove);
  listenToViewport("pointerup", handlePointerUp);
  listenToViewport("lostpointercapture", endDrag);
  listenToViewport("dragstart", (event) => event.preventDefault());
  listenToViewport("dblclick", (event) => event.target.closest("code") || sendCommand("zoom_out"));
  if (indexBox) protectIndexBox(indexBox, listenToWidget);
  preserveFocus(getRoot, viewport, signal);

  const observer = new ResizeObserver(() => {
    const count = Math.floor((el.clientWidth * PROBE_LENGTH) / probe.clientWidth) - MARGIN_COLUMNS;
    if (count > 0 && count !== columns) sendCommand("resize", (columns = count));
  });
  observer.observe(el);
  channel.on("msg:custom", client.handleMessage);
  return () => {
    observer.disconnect();
    controller.abort();
    channel.off("msg:custom", client.handleMessage);
  };
}

// After a page reload, Jupyter no longer maps display ids to outputs, so update them here.
function updateSnapshotOutputs(notebookModel, { snapshot, snapshot_id: snapshotId }) {
  for (const { outputs } of (snapshot && notebookModel?.cells) ?? []) {
    for (let index = 0; index < (outputs?.length ?? 0); index++) {
      const html = outputs.get(index).data["text/html"];
      if (html?.includes(snapshotId) && html !== snapshot["text/html"]) {
        outputs.set(index, { ...outputs.get(index).toJSON(), data: snapshot });
      }
    }
  }
}

async function initialize({ model }) {
  const manager = model.widget_manager;
  const channel = await manager.get_model(model.get("channel_id"));
  channel.on("msg:custom", (message) => updateSnapshotOutputs(manager.context?.model, message));
}

export default { initialize, render };
