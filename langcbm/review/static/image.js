// The image viewer, with zoom and panning.

import { request } from "./api.js";
import { byId, setText } from "./dom.js";

const MAX_ZOOM = 32;
const ZOOM_STEP = 1.5;
const PAN_PIXELS = 60;
const PAN_DIRECTIONS = {
  ArrowLeft: [1, 0],
  ArrowRight: [-1, 0],
  ArrowUp: [0, 1],
  ArrowDown: [0, -1],
};

const [viewport, container, canvas, cropOutline] = [
  "viewport",
  "image-container",
  "image",
  "crop-outline",
].map(byId);
let crop = null;
// `x` and `y` are the offset of the image's center from the viewport's.
let transform = { zoom: 1, x: 0, y: 0 };

export function initImageViewer(setup) {
  crop = setup.crop;
  cropOutline.hidden = crop === null;
  byId("zoom-in").onclick = () => zoomBy(ZOOM_STEP);
  byId("zoom-out").onclick = () => zoomBy(1 / ZOOM_STEP);
  byId("zoom-fit").onclick = () => applyTransform({ zoom: 1, x: 0, y: 0 });
  viewport.onwheel = (event) => {
    event.preventDefault();
    const box = viewport.getBoundingClientRect();
    const [x, y] = [event.x - box.x - box.width / 2, event.y - box.y - box.height / 2];
    zoomBy(ZOOM_STEP ** (-event.deltaY / 200), x, y);
  };
  container.onpointerdown = (event) => container.setPointerCapture(event.pointerId);
  container.onpointermove = (event) => {
    if (container.hasPointerCapture(event.pointerId)) panBy(event.movementX, event.movementY);
  };
  new ResizeObserver(() => applyTransform(transform)).observe(viewport);
}

/** Resolves to `{ bitmap }` or `{ error }`, so that a case and its image can appear together. */
export async function fetchImage({ id, status }) {
  if (status === "failed") return { error: new Error("There is no picture to show.") };
  try {
    const blob = await request(`cases/${id}/picture`, null, { isSlow: true });
    return { bitmap: await createImageBitmap(blob) };
  } catch (error) {
    return { error };
  }
}

export function renderImage({ bitmap, error }) {
  container.hidden = byId("zoom").hidden = !bitmap;
  setText("image-error", error?.message ?? "");
  if (!bitmap) return;
  Object.assign(canvas, { width: bitmap.width, height: bitmap.height });
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  bitmap.close();
  applyTransform({ zoom: 1, x: 0, y: 0 });
}

export function getImageKeyAction(key, event) {
  if (!event.shiftKey || !PAN_DIRECTIONS[key]) return null;
  return () => panBy(...PAN_DIRECTIONS[key].map((sign) => sign * PAN_PIXELS));
}

function panBy(x, y) {
  applyTransform({ ...transform, x: transform.x + x, y: transform.y + y });
}

/** The point `x`, `y` of the viewport stays fixed. */
function zoomBy(factor, x = 0, y = 0) {
  const zoom = Math.min(Math.max(transform.zoom * factor, 1), MAX_ZOOM);
  const ratio = zoom / transform.zoom;
  applyTransform({ zoom, x: x + (transform.x - x) * ratio, y: y + (transform.y - y) * ratio });
}

function applyTransform({ zoom, x, y }) {
  const [viewportWidth, viewportHeight] = [viewport.clientWidth, viewport.clientHeight];
  const scale = zoom * Math.min(viewportWidth / canvas.width, viewportHeight / canvas.height);
  const [width, height] = [scale * canvas.width, scale * canvas.height];
  const clampOffset = (offset, overflow) => Math.min(Math.max(offset, -overflow / 2), overflow / 2);
  transform = {
    zoom,
    x: clampOffset(x, Math.max(width - viewportWidth, 0)),
    y: clampOffset(y, Math.max(height - viewportHeight, 0)),
  };
  const left = (viewportWidth - width) / 2 + transform.x;
  const top = (viewportHeight - height) / 2 + transform.y;
  Object.assign(container.style, {
    width: `${width}px`,
    height: `${height}px`,
    translate: `${left}px ${top}px`,
  });
  cropOutline.style.width = cropOutline.style.height = `${crop * Math.min(width, height)}px`;
}
