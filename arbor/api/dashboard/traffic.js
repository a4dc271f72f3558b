// The chart of an alias's replies per hour.

import { Chart } from "./chart.js";
import { h } from "./elements.js";

const HOUR = 3600;
const HOURS = 7 * 24;
const DAY_LABEL = new Intl.DateTimeFormat(undefined, { weekday: "short" });
const HOUR_LABEL = new Intl.DateTimeFormat(undefined, {
  weekday: "short",
  hour: "numeric",
  minute: "2-digit",
});

/** `hours` is oldest first, and lacks the hours without traffic. Each hour is one of the chart's steps. */
export function trafficChart(hours) {
  // The server's clock may be ahead of the browser's, and its newest hour must still be shown.
  const lastHour = Math.max(Math.floor(Date.now() / 1000 / HOUR) * HOUR, hours.at(-1)?.hour ?? 0);
  const hourOf = (step) => lastHour - (HOURS - step) * HOUR;
  const dateOf = (step) => new Date(hourOf(step) * 1000);
  const replies = new Map(hours.map((each) => [each.hour, each.replies]));
  const steps = Array.from({ length: HOURS }, (_, index) => index + 1);
  const values = steps.map((step) => replies.get(hourOf(step)) ?? 0);
  return h(Chart, {
    title: "Replies per hour, last 7 days",
    lines: [{ steps, values }],
    changes: [],
    lastStep: HOURS,
    smoothing: 0,
    revision: `${lastHour} ${values}`,
    xAxis: {
      unit: "hour",
      ticks: () => steps.filter((step) => dateOf(step).getHours() === 0),
      label: (step) => DAY_LABEL.format(dateOf(step)),
      range: (first, last) => HOUR_LABEL.formatRange(dateOf(first), dateOf(last + 1)),
    },
  });
}
