// Reports the output width in characters for as long as the model exists, even without a view.

const PROBE_LENGTH = 100;
const PADDING_PIXELS = 20;
const MIN_COLUMNS = 20;
const COMM_TARGET = "tensorlog_nb.width";
const NOTEBOOK = ".jp-Notebook";
// An input is as wide as an output, and remains after Clear Outputs.
const TEXT_AREA = ".jp-OutputArea-output, .jp-CodeCell .jp-InputArea-editor";

function measureCharacterWidth() {
  const probe = document.body.appendChild(document.createElement("span"));
  probe.textContent = "0".repeat(PROBE_LENGTH);
  probe.style.cssText =
    "position:fixed;visibility:hidden;" +
    "font:var(--jp-code-font-size,14px) var(--jp-code-font-family,monospace)";
  const { width } = probe.getBoundingClientRect();
  probe.remove();
  return width / PROBE_LENGTH;
}

// During Run All, a message to the main shell waits behind every cell. A subshell does not.
// ipykernel routes a widget's messages to the shell that created it, so this opens its own comm.
async function sendThroughSubshell(kernel, message) {
  if (!kernel?.supportsSubshells) return;
  const comm = kernel.createComm(COMM_TARGET);
  comm.commsOverSubshells = "perComm";
  await comm.subshellStarted;
  comm.open(message);
}

export default () => {
  let [model, notebook, view, reportedColumns] = [null, null, null, 0];
  const observer = new ResizeObserver(reportWidth);

  function observeNotebook(element) {
    if (!element || element === notebook) return;
    if (notebook) observer.unobserve(notebook);
    observer.observe((notebook = element));
  }

  function reportWidth() {
    observeNotebook(view?.closest(NOTEBOOK));
    const areas = [view?.closest(TEXT_AREA), ...(notebook?.querySelectorAll(TEXT_AREA) ?? []), view];
    const width = areas.find((element) => element?.clientWidth)?.clientWidth;
    if (!width) return;
    const count = Math.floor((width - PADDING_PIXELS) / measureCharacterWidth());
    const columns = Math.max(MIN_COLUMNS, count);
    if (!reportedColumns) sendThroughSubshell(model.widget_manager.kernel, { columns });
    if (columns !== reportedColumns) model.send({ columns });
    reportedColumns = columns;
  }

  return {
    initialize(context) {
      model = context.model;
      observeNotebook([...document.querySelectorAll(NOTEBOOK)].find((each) => each.clientWidth));
      return () => observer.disconnect();
    },
    render({ el }) {
      observer.observe((view = el));
    },
  };
};
