// The body of an `onpointermove` handler on an output's root. It shows the index, labels and value
// of the heat map cell under the pointer. hover.py describes the data, and joins these lines, so
// every statement needs its semicolon and every comment its own line.
const root = this;
const image = event.target;
if (!image.dataset.hover) return;

const decode = async (text) => {
  const compressed = new Blob([Uint8Array.from(atob(text), (char) => char.charCodeAt(0))]);
  const stream = compressed.stream().pipeThrough(new DecompressionStream('deflate'));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const bodyStart = bytes.indexOf(10) + 1;
  const data = JSON.parse(new TextDecoder().decode(bytes.subarray(0, bodyStart)));
  if (!data.dtype) return data;
  const name = data.dtype.replace('bool', 'uint8').replace(/^./, (char) => char.toUpperCase());
  data.Type = window[`${/int64/.test(data.dtype) ? 'Big' : ''}${name}Array`];
  const size = data.Type.BYTES_PER_ELEMENT;
  const count = data.shape[0] * data.shape[1] * data.channels;
  const getByte = (_, index) => bytes[bodyStart + (index % size) * count + Math.floor(index / size)];
  data.values = new data.Type(new Uint8Array(count * size).map(getByte).buffer);
  data.mask = bytes.subarray(bodyStart + count * size);
  return data;
};

const formatValue = (data, index) => {
  const value = data.values[index];
  if (data.mask[index]) return 'masked';
  if (data.dtype === 'bool') return value ? 'True' : 'False';
  if (!data.dtype.startsWith('float') || !isFinite(value)) return `${value}`.replace('Infinity', 'inf');
  // Without `digits`, use the shortest text that parses back to the same value in its dtype.
  let digits = data.digits ?? 1;
  while (!data.digits && data.Type.of(value.toPrecision(digits))[0] !== value) digits++;
  const rounded = Number(value.toPrecision(digits));
  const text = value && Math.abs(value) < 1e-4 ? rounded.toExponential() : `${rounded}`;
  return data.digits && value ? `≈${text}` : text;
};

const describeCell = (data, row, column) => {
  const tileHeight = data.shape[0] / data.templates.length;
  const tileWidth = data.shape[1] / data.templates[0].length;
  let isGutter = false;
  const fillField = (key) => {
    const text = data.rowFields[key]?.[row % tileHeight] ?? data.columnFields[key]?.[column % tileWidth];
    isGutter ||= text === undefined;
    return text;
  };
  const template = data.templates[Math.floor(row / tileHeight)][Math.floor(column / tileWidth)];
  const position = template.replace(/[\x01-\x04]/g, fillField);
  if (!position || isGutter) return '';
  if (!data.values) return position;
  const start = (row * data.shape[1] + column) * data.channels;
  const text = Array.from({ length: data.channels }, (_, offset) => formatValue(data, start + offset)).join(', ');
  return `${position} ${data.isPooled ? 'contains' : '='} ${text}`.replace(/= ≈(?=[^,]*$)/, '≈ ');
};

// A small NaN or inf cell is drawn as a larger dot, all of which selects that cell.
const findCell = (data, x, y, cellWidth, cellHeight) => {
  const clamp = (position, axis) => Math.max(0, Math.min(Math.floor(position), data.shape[axis] - 1));
  const isNonFinite = (index) => data.values && !data.mask[index] && !isFinite(Number(data.values[index]));
  let nearest = [clamp(y / cellHeight, 0), clamp(x / cellWidth, 1)];
  let minDistance = Math.min(cellWidth, cellHeight) < 4 ? 5 : 0;
  for (let row = clamp((y - 5) / cellHeight, 0); row <= clamp((y + 5) / cellHeight, 0); row++) {
    for (let column = clamp((x - 5) / cellWidth, 1); column <= clamp((x + 5) / cellWidth, 1); column++) {
      const distance = Math.hypot((column + 0.5) * cellWidth - x, data.shape[0] > 1 ? (row + 0.5) * cellHeight - y : 0);
      if (distance < minDistance && isNonFinite((row * data.shape[1] + column) * data.channels)) {
        [nearest, minDistance] = [[row, column], distance];
      }
    }
  }
  return nearest;
};

// A popover escapes the clipping of the output area, and is removed together with the output.
const addPopover = (className, css) => {
  const popover = Object.assign(document.createElement('div'), { className, popover: 'manual' });
  popover.style.cssText = `position:fixed;inset:auto;margin:0;border:0;pointer-events:none;${css}`;
  return root.appendChild(popover);
};

const [outline, tooltip] = (root.hoverPopovers ??= [
  addPopover('tl-hover-cell', 'padding:0;background:none;box-shadow:0 0 0 1px #fff,0 0 0 2px #222'),
  addPopover('tl-hover', 'padding:3px 8px;border-radius:4px;font:12px Menlo,Consolas,monospace;white-space:pre-wrap;color:#fff;background:#222;box-shadow:0 0 0 1px #888,0 2px 8px #0005'),
]);
const setVisible = (isVisible) => [outline, tooltip].forEach((popover) => popover.togglePopover(isVisible));
image.onpointerleave = image.onwheel = () => setVisible(false);

(image.hoverData ??= decode(image.dataset.hover)).then((data) => {
  // In a quirks-mode document, a bare `:hover` matches only links.
  if (!image.matches('img:hover')) return;
  const box = image.getBoundingClientRect();
  const [height, width] = [box.height / data.shape[0], box.width / data.shape[1]];
  const [row, column] = findCell(data, event.clientX - box.left, event.clientY - box.top, width, height);
  tooltip.textContent = describeCell(data, row, column);
  setVisible(tooltip.textContent !== '');
  const moveTo = (popover, left, top) => Object.assign(popover.style, { left: `${left}px`, top: `${top}px` });
  Object.assign(moveTo(outline, box.left + column * width, box.top + row * height), { width: `${width}px`, height: `${height}px` });
  moveTo(tooltip, 0, 0);
  const left = Math.min(event.clientX + 14, window.innerWidth - tooltip.offsetWidth - 8);
  const above = event.clientY - tooltip.offsetHeight - 12;
  moveTo(tooltip, Math.max(0, left), above < 0 ? event.clientY + 20 : above);
});
