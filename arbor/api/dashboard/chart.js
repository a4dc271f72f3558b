// A line chart of one metric. What it draws is bounded by its width, however many steps there are.

import { html, show, svg } from "./dom.js";
import { distinguishing } from "./format.js";

const HEIGHT = 132;
const MARGIN = { left: 52, right: 10, top: 8, bottom: 20 };
const PIXELS_PER_POINT = 2;
const PIXELS_PER_CHARACTER = 6.5;
const READING_DIGITS = 7;
const STEP_LABEL = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 2 });

/**
 * Each stretch of `size` steps becomes one point. It has the mean of their moving averages, and the range
 * of their plain values, so that no spike is lost.
 */
function thinned({ steps, values }, size, smoothing) {
  const points = [];
  let [point, average, weight] = [null, 0, 0];
  steps.forEach((step, index) => {
    const [value, place] = [values[index], Math.ceil(step / size)];
    if (point?.place !== place)
      points.push((point = { place, first: step, value: 0, count: 0, low: value, high: value }));
    // Dividing by the weights so far keeps the first values from being pulled towards zero.
    weight = smoothing * weight + 1;
    average += (value - average) / weight;
    point.value += (average - point.value) / ++point.count;
    point.step = step;
    point.low = Math.min(point.low, value);
    point.high = Math.max(point.high, value);
  });
  return points;
}

/** Cut wherever steps between two points have no value. */
function unbroken(points) {
  const stretches = [];
  points.forEach((point, index) => {
    if (points[index - 1]?.place !== point.place - 1) stretches.push([]);
    stretches.at(-1).push(point);
  });
  return stretches;
}

/** With some room around the values, but never below zero for those that are not. */
function rangeOf(points, isCount) {
  const [low, high] = [
    Math.min(...points.map((each) => each.low)),
    Math.max(...points.map((each) => each.high)),
  ];
  const isFlat = high - low <= Math.abs(high) * 1e-6;
  const room = isFlat ? Math.max(Math.abs(high) / 10, isCount ? 1 : 0) || 1 : (high - low) * 0.06;
  return [low < 0 ? low - room : Math.max(0, low - room), high + room];
}

function ticks(low, high, count, least) {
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
  reading = html("output");
  markers = svg("g");

  /** `onPick` gets the step that was clicked. */
  constructor(key, title, onPick) {
    this.plot = svg("svg", {
      height: HEIGHT,
      role: "img",
      "aria-label": `${title} by step`,
      onpointermove: (event) => this.readOut(this.stepAt(event)),
      onpointerleave: () => this.readOut(null),
      onclick: (event) => onPick?.(this.stepAt(event)),
    });
    const caption = html("figcaption", {}, html("span", {}, title), this.reading);
    this.element = html("figure", { "data-key": key }, caption, this.plot);
    // This also draws it for the first time, when the widths of all charts are known at once.
    new ResizeObserver(([{ contentRect }]) => {
      if (this.width === contentRect.width) return;
      this.width = contentRect.width;
      this.draw();
    }).observe(this.plot);
  }

  /** `lines` has a series or nothing for each run. The axis ends at `lastStep`, as on the charts around it. */
  draw(data = this.data) {
    const { lines, lastStep, smoothing, joinsGaps } = (this.data = data);
    const right = this.width - MARGIN.right;
    if (!(right > 2 * MARGIN.left)) return;
    const size = Math.ceil(lastStep / ((right - MARGIN.left) / PIXELS_PER_POINT));
    this.lines = lines.map((line) => (line ? thinned(line, joinsGaps ? 1 : size, smoothing) : []));
    const isCount = lines.every((line) => !line || line.values.every(Number.isInteger));
    const [low, high] = rangeOf(this.lines.flat(), isCount);
    // A single level would give no scale.
    const [few, more] = [4, 7].map((count) => ticks(low, high, count, isCount ? 1 : 0));
    const levels = few.length > 1 ? few : more;
    const label = distinguishing(levels);
    this.format = distinguishing([low, low + (high - low) / 20, high], READING_DIGITS);

    const left = Math.max(
      MARGIN.left,
      ...levels.map((level) => 10 + PIXELS_PER_CHARACTER * label(level).length),
    );
    const bottom = HEIGHT - MARGIN.bottom;
    const x = (this.x = (step) => left + ((right - left) * step) / lastStep);
    const y = (this.y = (value) => bottom - ((bottom - MARGIN.top) * (value - low)) / (high - low));
    const anchor = (step) => (x(step) > right - 12 ? "end" : "middle");
    this.plot.replaceChildren(
      ...levels.flatMap((value) => [
        svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
        svg("text", { class: "level", x: left - 6, y: y(value) + 3, "text-anchor": "end" }, label(value)),
      ]),
      ...ticks(0, lastStep, 5, 1).map((step) =>
        svg("text", { x: x(step), y: HEIGHT - 4, "text-anchor": anchor(step) }, STEP_LABEL.format(step)),
      ),
      ...this.lines.map((points, place) => svg("g", { class: `run${place}` }, this.shapes(points))),
      this.markers,
    );
    this.readOut(this.pointedAt);
  }

  shapes(points) {
    const trace = (part, key) =>
      part.map((each) => `${this.x(each.step).toFixed(1)},${this.y(each[key]).toFixed(1)}`);
    const dot = (point) => svg("circle", { r: 1.8, cx: this.x(point.step), cy: this.y(point.value) });
    const { joinsGaps, smoothing } = this.data;
    return (joinsGaps ? [points] : unbroken(points)).map((part) => [
      (joinsGaps || part.length === 1) && part.map(dot),
      svg("polygon", {
        class: smoothing > 0 && "plain",
        points: [...trace(part, "high"), ...trace(part, "low").reverse()].join(" "),
      }),
      part.length > 1 && svg("polyline", { points: trace(part, "value").join(" ") }),
    ]);
  }

  stepAt(event) {
    const at = event.clientX - this.plot.getBoundingClientRect().left;
    return nearest(this.lines.flat(), (point) => this.x(point.step) - at).step;
  }

  /** Each line's value near a step, or else its last. */
  readOut(step) {
    this.pointedAt = step ?? null;
    const chosen = this.lines.flatMap((points, place) => {
      if (!points.length || step > points.at(-1).step) return [];
      return [
        [place, this.pointedAt === null ? this.lastOf(place) : nearest(points, (each) => each.step - step)],
      ];
    });
    const first = chosen.find(([, point]) => point.step === step)?.[1].first;
    const isOverlay = this.lines.length > 1;
    show(
      this.reading,
      html("small", {}, first !== undefined && (first < step ? `steps ${first}–${step}` : `step ${step}`)),
      chosen.map(([place, { value }]) =>
        html("span", { class: isOverlay && `run${place}` }, this.format(value)),
      ),
    );
    const marker = ([place, point]) =>
      svg("circle", { class: `run${place}`, r: 3, cx: this.x(point.step), cy: this.y(point.value) });
    this.markers.replaceChildren(...chosen.map(marker));
  }

  /** Unless it is smoothed, the last step's own value, and not the mean of its stretch. */
  lastOf(place) {
    const point = this.lines[place].at(-1);
    return this.data.smoothing ? point : { ...point, value: this.data.lines[place].values.at(-1) };
  }
}

const nearest = (points, distance) =>
  points.reduce((best, point) => (Math.abs(distance(point)) < Math.abs(distance(best)) ? point : best));
