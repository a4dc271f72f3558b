// A line chart of one metric, with a line for each run. What it draws is bounded by its width, however many
// steps there are.

import { changeMark } from "./changes.js";
import { Component, createRef, Fragment, h } from "./elements.js";
import { distinctFormat } from "./format.js";

const HEIGHT = 132;
const MARGIN = { left: 52, right: 10, top: 8, bottom: 20 };
const STRIP_HEIGHT = 7;
const PIXELS_PER_POINT = 2;
const PIXELS_PER_CHARACTER = 6.5;
const READING_DIGITS = 7;
const STEP_LABEL = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 2 });
const STEP_AXIS = {
  unit: "step",
  ticks: (lastStep) => ticks(0, lastStep, 5, 1),
  label: (step) => STEP_LABEL.format(step),
  range: (first, last) => (first < last ? `steps ${first}–${last}` : `step ${last}`),
};

/**
 * Merges each bin of `size` steps into one point. The point's `value` is the mean of the smoothed values.
 * Its `low` and `high` are of the unsmoothed values, so that no spike is lost.
 */
function thin({ steps, values }, size, smoothing) {
  const points = [];
  let [point, average, weight] = [null, 0, 0];
  steps.forEach((step, index) => {
    const [value, bin] = [values[index], Math.ceil(step / size)];
    if (point?.bin !== bin) {
      point = { bin, firstStep: step, value: 0, count: 0, low: value, high: value };
      points.push(point);
    }
    // Dividing by the sum of the weights so far keeps the moving average from starting at zero.
    weight = smoothing * weight + 1;
    average += (value - average) / weight;
    point.value += (average - point.value) / ++point.count;
    point.step = step;
    point.low = Math.min(point.low, value);
    point.high = Math.max(point.high, value);
  });
  return points;
}

/** Splits a line at each empty bin, so that it suggests no values for steps that have none. */
function splitAtGaps(points) {
  const segments = [];
  points.forEach((point, index) => {
    if (points[index - 1]?.bin !== point.bin - 1) segments.push([]);
    segments.at(-1).push(point);
  });
  return segments;
}

/** The y axis's range. It leaves room around the values, but goes below zero only if a value does. */
function paddedRange(points, isCount) {
  const low = Math.min(...points.map((each) => each.low));
  const high = Math.max(...points.map((each) => each.high));
  const isFlat = high - low <= Math.abs(high) * 1e-6;
  const room = isFlat ? Math.max(Math.abs(high) / 10, isCount ? 1 : 0) || 1 : (high - low) * 0.06;
  return [low < 0 ? low - room : Math.max(0, low - room), high + room];
}

/** About `count` round numbers from `low` to `high`, at least `leastGap` apart. */
function ticks(low, high, count, leastGap) {
  const rough = Math.max((high - low) / count, leastGap);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const [first, last] = [Math.ceil(low / gap - 1e-9), Math.floor(high / gap + 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
}

const nearest = (points, distance) =>
  points.reduce((best, point) => (Math.abs(distance(point)) < Math.abs(distance(best)) ? point : best));

function axes({ x, y, left, right, levels, label }, { lastStep, xAxis = STEP_AXIS }) {
  const gridLine = (value) => [
    h("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    h("text", { class: "level", x: left - 6, y: y(value) + 3, "text-anchor": "end" }, label(value)),
  ];
  const stepLabel = (step) => {
    const anchor = x(step) > right - 12 ? "end" : "middle";
    return h("text", { x: x(step), y: HEIGHT - 4, "text-anchor": anchor }, xAxis.label(step));
  };
  return [levels.map(gridLine), xAxis.ticks(lastStep).map(stepLabel)];
}

/** One run's line, over a band from its points' lows to their highs. */
function curve(points, { x, y }, { smoothing, joinsGaps }) {
  const trace = (segment, key) =>
    segment.map((each) => `${x(each.step).toFixed(1)},${y(each[key]).toFixed(1)}`);
  const dot = (point) => h("circle", { r: 1.8, cx: x(point.step), cy: y(point.value) });
  return (joinsGaps ? [points] : splitAtGaps(points)).map((segment) => [
    (joinsGaps || segment.length === 1) && segment.map(dot),
    h("polygon", {
      class: smoothing > 0 && "outlined",
      points: [...trace(segment, "high"), ...trace(segment, "low").reverse()].join(" "),
    }),
    segment.length > 1 && h("polyline", { points: trace(segment, "value").join(" ") }),
  ]);
}

/** All of a chart that does not depend on the pointer, so that moving the pointer recomputes none of it. */
function layOut(props, width) {
  const { lines, changes, lastStep, smoothing, joinsGaps } = props;
  const right = width - MARGIN.right;
  const size = joinsGaps ? 1 : Math.ceil(lastStep / ((right - MARGIN.left) / PIXELS_PER_POINT));
  const runs = lines.map((line) => (line ? thin(line, size, smoothing) : []));

  const isCount = lines.every((line) => !line || line.values.every(Number.isInteger));
  const [low, high] = paddedRange(runs.flat(), isCount);
  // The y axis needs two ticks to show a scale, so it gets finer ones where the coarse ones are too few.
  const [coarse, fine] = [4, 7].map((count) => ticks(low, high, count, isCount ? 1 : 0));
  const levels = coarse.length > 1 ? coarse : fine;
  const label = distinctFormat(levels);
  const format = distinctFormat([low, low + (high - low) / 20, high], READING_DIGITS);

  const left = Math.max(MARGIN.left, ...levels.map((each) => 10 + PIXELS_PER_CHARACTER * label(each).length));
  const bottom = HEIGHT - MARGIN.bottom;
  const x = (step) => left + ((right - left) * step) / lastStep;
  const y = (value) => bottom - ((bottom - MARGIN.top) * (value - low)) / (high - low);
  const curves = runs.map((points, run) => h("g", { class: `run${run}` }, curve(points, { x, y }, props)));
  // Marks of full height would hide the curves of several runs, so each run then gets a strip at the top.
  const marks = changes.map((ofRun, run) => {
    const [top, end] = changes.length > 1 ? [run * STRIP_HEIGHT, (run + 1) * STRIP_HEIGHT] : [0, bottom];
    return h("g", { class: changes.length > 1 ? `strip run${run}` : "marks" }, ofRun.map((each) => changeMark(each, x, top, end)));
  });
  const picture = h(Fragment, {}, axes({ x, y, left, right, levels, label }, props), curves, marks);
  return { runs, x, y, picture, format };
}

/** The text above a chart: the step or steps under the pointer, and each run's value at its marked point. */
function readOut(marked, pointedStep, format, xAxis) {
  const pointed = marked.find((point) => point?.step === pointedStep);
  const steps = pointed && xAxis.range(pointed.firstStep, pointedStep);
  const value = (point, run) =>
    point && h("span", { class: marked.length > 1 && `run${run}` }, format(point.value));
  return h("output", {}, h("small", {}, steps), marked.map(value));
}

/**
 * `lines` has `{ steps, values }` for each run, or undefined for a run without this metric. Those arrays
 * grow in place, so a change of `revision` is what tells the chart to lay itself out again. `changes` has each
 * run's list of changes. `xAxis` names the steps, for a chart in which they stand for something else.
 */
export class Chart extends Component {
  state = { width: 0, pointedStep: null };
  plot = createRef();
  resizes = new ResizeObserver(([{ contentRect }]) => this.setState({ width: contentRect.width }));

  componentDidMount() {
    this.resizes.observe(this.plot.current);
  }

  componentWillUnmount() {
    this.resizes.disconnect();
  }

  render({ title, lines, revision, xAxis = STEP_AXIS, onPickStep }, { width, pointedStep }) {
    const key = `${width} ${revision}`;
    if (key !== this.layoutKey) this.layout = width > 2 * MARGIN.left ? layOut(this.props, width) : {};
    this.layoutKey = key;
    const { runs = [], x, y, picture, format } = this.layout;

    const marked = runs.map((points, run) => this.markedPoint(points, lines[run]));
    const marker = (point, run) =>
      point && h("circle", { class: `run${run}`, r: 3, cx: x(point.step), cy: y(point.value) });
    const plot = h(
      "svg",
      {
        ref: this.plot,
        height: HEIGHT,
        role: "img",
        "aria-label": `${title} by ${xAxis.unit}`,
        onPointerMove: (event) => this.setState({ pointedStep: this.stepAt(event) }),
        onPointerLeave: () => this.setState({ pointedStep: null }),
        onClick: (event) => onPickStep?.(this.stepAt(event)),
      },
      picture,
      marked.map(marker),
    );
    const caption = h("figcaption", {}, h("span", {}, title), readOut(marked, pointedStep, format, xAxis));
    return h("figure", {}, caption, plot);
  }

  stepAt({ clientX, currentTarget }) {
    const { runs, x } = this.layout;
    const left = clientX - currentTarget.getBoundingClientRect().left;
    return nearest(runs.flat(), (point) => x(point.step) - left).step;
  }

  /** The point of one run that the read-out shows: the nearest to the pointer, or else the last. */
  markedPoint(points, line) {
    const { pointedStep } = this.state;
    if (!points.length || pointedStep > points.at(-1).step) return null;
    if (pointedStep !== null) return nearest(points, (point) => point.step - pointedStep);
    // Without smoothing, users expect the last step's own value, and not the mean of its bin.
    return this.props.smoothing ? points.at(-1) : { ...points.at(-1), value: line.values.at(-1) };
  }
}
