// The page's side of the protocol in viewport.py: sends commands, and caches the returned frames.

const PREFETCH_OFFSETS = [1, -1, 2, 3, -2];
const PREFETCH_DEBOUNCE_MS = 60;
const STALL_TIMEOUT_MS = 1000;

function clamp(value, low, high) {
  return Math.max(low, Math.min(value, high));
}

class KernelClient {
  kernelState = { version: -1, rank: 0, length: 0, can_prefetch: false };
  frames = new Map();
  pendingRequests = [];
  queuedCommands = [];
  hoveredPoint = undefined;
  hasPainted = false;
  isStalled = false;
  prefetchTimer = 0;
  stallTimer = 0;

  constructor(channel, onChange) {
    Object.assign(this, { channel, onChange });
  }

  // The kernel's rank after the unanswered commands, up to the first unpredictable one.
  get predictedRank() {
    const lastRank = Math.max(0, this.kernelState.length - 1);
    const sentCommands = this.pendingRequests.flatMap((request) => request.commands);
    let { rank } = this.kernelState;
    for (const command of [...sentCommands, ...this.queuedCommands]) {
      if (command.name === "step") rank = clamp(rank + command.arguments[0], 0, lastRank);
      else if (command.name === "first") rank = 0;
      else if (command.name === "last") rank = lastRank;
      else if (command.name !== "resize") break;
    }
    return rank;
  }

  queueCommand(frameKey, name, ...values) {
    const isIdempotent = name === "seek" || name === "resize";
    if (isIdempotent && this.queuedCommands.at(-1)?.name === name) this.queuedCommands.pop();
    this.queuedCommands.push({ name, arguments: values, frame_key: frameKey });
    this.onChange();
    // Defer a step, so that handling its response does not delay this paint.
    if (name === "step") requestAnimationFrame(() => setTimeout(() => this.requestIfNeeded()));
    else this.requestIfNeeded();
  }

  findMissingRanks() {
    const { predictedRank, kernelState } = this;
    const offsets = kernelState.can_prefetch && !this.prefetchTimer ? PREFETCH_OFFSETS : [];
    return [0, ...offsets]
      .map((offset) => predictedRank + offset)
      .filter((rank) => rank >= 0 && rank < kernelState.length && !this.frames.has(rank));
  }

  requestIfNeeded() {
    if (this.pendingRequests.length) return;
    const hasWork = this.queuedCommands.length || this.hoveredPoint;
    if (hasWork || this.findMissingRanks().length) this.sendRequest();
  }

  sendRequest() {
    const prefetch = this.findMissingRanks().slice(0, 1);
    const request = {
      id: Math.random(),
      commands: this.queuedCommands.splice(0),
      point: this.hoveredPoint,
      version: this.kernelState.version,
      cached: [...this.frames.keys()],
      prefetch,
      has_painted: this.hasPainted,
    };
    this.hoveredPoint = undefined;
    this.pendingRequests.push(request);
    this.stallTimer ||= setTimeout(() => {
      this.isStalled = true;
      this.onChange();
    }, STALL_TIMEOUT_MS);
    this.channel.send(request, {});
  }

  handleMessage = ({ frames, request_id: requestId, readout, ...kernelState }) => {
    if (!frames) return;
    if (kernelState.version !== this.kernelState.version) this.frames.clear();
    this.kernelState = kernelState;
    // Responses arrive in order, so any request before this one was lost.
    const answeredCount = this.pendingRequests.findIndex(({ id }) => id === requestId) + 1;
    if (answeredCount) {
      this.pendingRequests.splice(0, answeredCount);
      clearTimeout(this.stallTimer);
      [this.stallTimer, this.isStalled] = [0, false];
    } else {
      // Do not prefetch while a slider is being dragged.
      clearTimeout(this.prefetchTimer);
      this.prefetchTimer = setTimeout(() => {
        this.prefetchTimer = 0;
        this.requestIfNeeded();
      }, PREFETCH_DEBOUNCE_MS);
    }
    for (const [rank, innerHTML] of Object.entries(frames)) {
      const { content } = Object.assign(document.createElement("template"), { innerHTML });
      this.frames.set(Number(rank), { content, key: [kernelState.version, Number(rank)] });
    }
    const { predictedRank } = this;
    for (const rank of this.frames.keys()) {
      if (Math.abs(rank - predictedRank) > PREFETCH_OFFSETS.length) this.frames.delete(rank);
    }
    this.onChange(answeredCount ? readout : null);
    // Do not request a frame again if rendering it raised.
    const hasFrame = Object.keys(frames).length || this.frames.has(predictedRank);
    if (hasFrame || this.queuedCommands.length || this.hoveredPoint) this.requestIfNeeded();
  };
}
