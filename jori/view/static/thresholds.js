// Keeps each slider, its number, the address and the forecast in step.

import {$, fetchPart} from "./view.js";

const SETTLE_MS = 400;
const form = $("sliders"), forecast = $("forecast");
let isAsking = false, isStale = false, exact = new AbortController(), exactTimer;

const isChanged = number => number.value === "" ? number.dataset.now !== "" : number.dataset.now === "" || Number(number.value) !== Number(number.dataset.now);
const failure = error => Object.assign(document.createElement("p"), {
  className: "note", role: "alert", textContent: error instanceof TypeError ? "The server does not answer. Is jori view still running?" : error.message,
});

function draw(slider) {
  const [number, range] = slider.querySelectorAll("input"), bars = slider.querySelectorAll("rect");
  const isMinimum = Boolean(slider.dataset.minimum), low = Number(range.min), high = Number(range.max);
  range.value = number.value || (isMinimum ? low : high);
  slider.classList.toggle("changed", isChanged(number));
  bars.forEach((bar, index) => {
    // A bar is coloured by the lowest value that it can hold.
    const edge = low + index / bars.length * (high - low), threshold = number.valueAsNumber;
    const value = Number(range.step) >= 1 ? Math.ceil(edge) : edge;
    bar.classList.toggle("lost", isMinimum ? value < threshold : value > threshold);
  });
}

function query() {
  const fields = [...form.querySelectorAll("[name]")].filter(field => field.type === "hidden" || isChanged(field));
  return new URLSearchParams(fields.map(field => [field.name, field.value])).toString();
}

// One request at a time, and then one more for wherever the slider has got to.
async function estimate() {
  exact.abort();
  clearTimeout(exactTimer);
  isStale = true;
  if (isAsking) return;
  isAsking = true;
  forecast.setAttribute("aria-busy", true);
  while (isStale) {
    isStale = false;
    const asked = query();
    const part = await fetchPart(`thresholds/estimate?${asked}`).then(body => body.childNodes, error => [failure(error)]);
    forecast.replaceChildren(...part);
    history.replaceState(null, "", asked ? `?${asked}` : location.pathname);
  }
  isAsking = false;
  forecast.setAttribute("aria-busy", false);
  exactTimer = setTimeout(countExactly, SETTLE_MS);
}

async function countExactly() {
  const count = $("count");
  if (!count?.dataset.exact) return;
  exact = new AbortController();
  const {signal} = exact;
  const part = await fetchPart(count.dataset.exact, signal).then(body => [...body.children], error => [failure(error)]);
  if (signal.aborted) return;
  count.querySelector(".working").remove();
  if (part[0].id === "exact") count.replaceChildren(...part);
  else count.append(...part);
}

form.addEventListener("input", ({target}) => {
  const slider = target.closest(".slider");
  if (target.type === "range") slider.querySelector("[name]").value = target.value;
  draw(slider);
  estimate();
});
form.addEventListener("submit", event => event.preventDefault());
form.querySelectorAll(".slider").forEach(draw);
countExactly();
