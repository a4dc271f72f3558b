// Numbers, sizes and times as text.

const USUAL_DIGITS = 3;
const MOST_DIGITS = 17;

export function number(value, digits = USUAL_DIGITS) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(digits)).toExponential();
  // From 100 on, keep at least four digits and all before the point, so that 12,345 is not shown as 12,300.
  const whole = size < 100 ? 0 : Math.floor(Math.log10(size)) + 1;
  const rounded = Number(value.toPrecision(Math.max(digits, whole, whole && 4)));
  return size >= 1000 ? rounded.toLocaleString("en", { maximumFractionDigits: 20 }) : String(rounded);
}

/** Returns a function that formats a number with as many digits as it takes to tell these values apart. */
export function distinctFormat(values, mostDigits = MOST_DIGITS) {
  // Values that agree to 15 digits count as equal, since the rest is rounding error from summing.
  const distinct = [...new Set(values.map((value) => Number(value.toPrecision(15))))];
  const count = (digits) => new Set(distinct.map((value) => number(value, digits))).size;
  let digits = USUAL_DIGITS;
  while (digits < mostDigits && count(digits) < distinct.length) digits++;
  return (value) => number(value, digits);
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value);

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(count || 1) / 3));
  return `${Number((count / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const sum = (values) => values.reduce((total, value) => total + value, 0);

export const mean = (values) => sum(values) / values.length;

const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const moment = (seconds) => MOMENT.format(seconds * 1000);
