// A line chart of one metric. What it draws is bounded by its width, however many steps there are.

import { html, mean, number, svg } from "./dom.js";

const HEIGHT = 132;
const MARGIN = { left: 52, right: 10, top: 8, bottom: 20 };
const PIXELS_PER_POINT = 2;
const STEP_LABEL = new Intl.NumberFormat("en", { notation: "compact" });

/** Neighbouring points become one, which keeps their range so that no spike is lost. */
function thinned(points, count) {
  const size = Math.ceil(points.length / count);
  const buckets = [];
  for (let start = 0; start < points.length; start += size) {
    const part = points.slice(start, start + size);
    const values = part.map(([, value]) => value);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    buckets.push({ first: part[0][0], step: part.at(-1)[0], value: mean(values), low, high });
  }
  return buckets;
}

function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const first = Math.ceil(low / gap - 1e-9);
  return Array.from(
    { length: Math.floor(high / gap + 1e-9) - first + 1 },
    (_, index) => (first + index) * gap,
  );
}

export class Chart {
  points = [];

  /** `onPick` gets the step that was clicked. */
  constructor(title, onPick) {
    this.reading = html("output");
    this.plot = svg("svg", {
      height: HEIGHT,
      role: "img",
      "aria-label": `${title} by step`,
      onpointermove: (event) => this.point(this.nearest(event)),
      onpointerleave: () => this.point(null),
      onclick: (event) => onPick(this.nearest(event).step),
    });
    this.element = html(
      "figure",
      {},
      html("figcaption", {}, html("span", {}, title), this.reading),
      this.plot,
    );
    new ResizeObserver(() => this.draw()).observe(this.element);
  }

  /** `lastStep` is where the axis ends, the same for all of a run's charts. */
  draw(lastStep = this.lastStep) {
    this.lastStep = lastStep;
    const right = this.plot.clientWidth - MARGIN.right;
    if (right <= MARGIN.left) return;
    const buckets = (this.buckets = thinned(this.points, (right - MARGIN.left) / PIXELS_PER_POINT));
    let [low, high] = [Math.min(...buckets.map((b) => b.low)), Math.max(...buckets.map((b) => b.high))];
    const size = Math.abs(high);
    const room = high - low > size / 50 ? (high - low) * 0.06 : size / 10 || 1;
    [low, high] = [low - room, high + room];
    const [last, bottom] = [this.lastStep, HEIGHT - MARGIN.bottom];
    const x = (this.x = (step) => MARGIN.left + ((right - MARGIN.left) * step) / last);
    const y = (this.y = (value) => bottom - ((bottom - MARGIN.top) * (value - low)) / (high - low));
    const trace = (key) =>
      buckets.map((bucket) => `${x(bucket.step).toFixed(1)},${y(bucket[key]).toFixed(1)}`);

    this.plot.replaceChildren(
      ...ticks(low, high, 4).flatMap((value) => [
        svg("line", { x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
        svg("text", { x: MARGIN.left - 6, y: y(value) + 3, "text-anchor": "end" }, number(value)),
      ]),
      ...ticks(0, last, 5, 1).map((step) =>
        svg(
          "text",
          { x: x(step), y: HEIGHT - 4, "text-anchor": x(step) > right - 12 ? "end" : "middle" },
          STEP_LABEL.format(step),
        ),
      ),
      svg("polygon", { points: [...trace("high"), ...trace("low").reverse()].join(" ") }),
      svg("polyline", { points: trace("value").join(" ") }),
      (this.marker = svg("circle", { r: 3 })),
    );
    this.point(null);
  }

  nearest(event) {
    const at = event.clientX - this.plot.getBoundingClientRect().left;
    const distance = (bucket) => Math.abs(this.x(bucket.step) - at);
    return this.buckets.reduce((best, bucket) => (distance(bucket) < distance(best) ? bucket : best));
  }

  /** Reads out a bucket, or else the last point. */
  point(bucket) {
    const [step, value] = bucket ? [bucket.step, bucket.value] : this.points.at(-1);
    const steps = bucket && (bucket.first < step ? `steps ${bucket.first}–${step}` : `step ${step}`);
    this.reading.replaceChildren(html("small", {}, steps), number(value));
    this.marker.setAttribute("cx", this.x(step));
    this.marker.setAttribute("cy", this.y(value));
  }
}
