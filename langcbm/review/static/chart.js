// The bar chart of each concept's contribution to the log odds of the suggested label.

import { byId, createElement, setText } from "./dom.js";
import { getSentence } from "./format.js";

// In log odds. A narrower axis would draw a negligible contribution as a long bar.
const MIN_AXIS_SPAN = 2;
const SIGNED_FORMAT = new Intl.NumberFormat("en", {
  signDisplay: "exceptZero",
  minimumFractionDigits: 1,
  maximumFractionDigits: 1,
});

export function renderChart({ label, weights, head_start: intercept }) {
  const bars = weights.map(({ group, value, log_odds: logOdds }) => ({
    name: getSentence(group, value).replace(/^The |\.$/g, ""),
    logOdds,
  }));
  bars.push({ name: "before any finding", logOdds: intercept, isIntercept: true });
  const values = bars.map(({ logOdds }) => logOdds);
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const toCssPercent = (logOdds) => `${(100 * logOdds) / Math.max(high - low, MIN_AXIS_SPAN)}%`;
  byId("chart").hidden = label === null;
  setText("chart-title", `For and against ${label ?? ""}`);
  byId("contributions").replaceChildren(
    ...bars.map(({ name, logOdds, isIntercept }) => {
      const bar = createElement("div", { className: logOdds < 0 ? "bar negative" : "bar" });
      bar.style.width = toCssPercent(Math.abs(logOdds));
      bar.style.marginLeft = toCssPercent(Math.min(logOdds, 0) - low);
      const tooltip = `Multiplies the odds by ${Number(Math.exp(logOdds).toPrecision(2))}`;
      return createElement(
        "tr",
        { className: isIntercept ? "intercept muted" : "" },
        createElement("th", { scope: "row" }, name),
        createElement("td", { title: tooltip }, bar),
        createElement("td", {}, SIGNED_FORMAT.format(logOdds).replace("-", "−")),
      );
    }),
  );
}
