// Tells the user when runs were scored in different ways, so that their scores cannot be compared.

import { badge, notice } from "./elements.js";

// The loop options that are digests of how a run is scored: the word on their badges, and their warning.
export const DIGESTS = {
  measure: [
    "scoring",
    "These runs were not scored alike: their validation tasks, scoring code or settings differ. " +
      "Compare validation scores only between runs with the same scoring number.",
  ],
  reward_code: [
    "code",
    "These runs have different reward code. Compare rewards only between runs with the same code number.",
  ],
};

const distinct = (runs, name) => [...new Set(runs.map((run) => run.loop_options[name]).filter(Boolean))];

/**
 * For each digest, its `warning` and its `badgeOf(run)`. Both give nothing if the `shown` runs agree in it.
 * Digests are numbered among `all` runs from the oldest, so that a filter or a new run changes no number.
 */
export function digestLabels(shown, all) {
  const labels = Object.entries(DIGESTS).map(([name, [word, warning]]) => {
    const differs = distinct(shown, name).length > 1;
    const known = distinct(all.toReversed(), name);
    const badgeOf = ({ loop_options }) =>
      differs && loop_options[name] && [" ", badge("warned", `${word} ${known.indexOf(loop_options[name]) + 1}`)];
    return [name, { warning: differs && notice("warned", warning), badgeOf }];
  });
  return Object.fromEntries(labels);
}
