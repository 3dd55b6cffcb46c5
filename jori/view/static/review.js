// The reviewer's queue, their verdicts and the keys. Data only ever reaches the page as text.

import {$, goTo, nextEvidence, prefetchDocument, scrollBy, showDocument, turnBy, zoomBy} from "./review_pages.js";

const TIMEOUT_MS = 60_000;
// No one reads an item in less, so a verdict that soon after another is the same press, made twice.
const READING_MS = 600;
const NAME_SLOT = "jori-reviewer";

// An entry is {key, accepted, note} as saved, `accepted` being null while it is open, and maybe an unsaved `draft` note.
let reviewer, entries, skipped, position, undoable;
let prefetched = new Map();
let busy = false, decidedAt = -Infinity;

const count = number => number.toLocaleString("en");
const isOpen = entry => entry.accepted === null;
// A note outlasts its tab until it is saved with a verdict.
const draftSlot = entry => `jori-note ${entry.key} ${reviewer}`;
const hasNewNote = () => !$("desk").hidden && !isOpen(entries[position]) && $("note").value !== entries[position].note;

function setDraft(entry, draft) {
  entry.draft = draft;
  if (draft === undefined) localStorage.removeItem(draftSlot(entry));
  else localStorage.setItem(draftSlot(entry), draft);
}

async function ask(path, options) {
  const reply = await fetch(`api/${path}`, {...options, signal: AbortSignal.timeout(TIMEOUT_MS)}).catch(() => {
    throw new Error("The server does not answer. Is jori review still running?");
  });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

// One thing at a time: a key pressed meanwhile would land on an item that the reviewer has not seen.
async function exclusively(work) {
  if (busy) return;
  busy = true;
  document.body.setAttribute("aria-busy", true);
  $("failure").hidden = true;
  try {
    await work();
  } catch (error) {
    $("failure").textContent = error.message;
    $("failure").hidden = false;
  } finally {
    busy = false;
    document.body.setAttribute("aria-busy", false);
  }
}

async function askName() {
  await saveNote();
  for (const id of ["desk", "tally", "reviewer", "finished"]) $(id).hidden = true;
  $("welcome").hidden = false;
  $("name").value = reviewer ?? "";
  $("name").focus();
  $("name").select();
}

async function begin(name) {
  ({reviewer, entries, skipped} = await ask(`queue?${new URLSearchParams({reviewer: name})}`));
  undoable = [];
  for (const entry of entries) entry.draft = localStorage.getItem(draftSlot(entry)) ?? undefined;
  // The tab's own memory comes first, in case two people share a browser.
  for (const memory of [sessionStorage, localStorage]) memory.setItem(NAME_SLOT, reviewer);
  $("reviewer").textContent = reviewer;
  $("status").textContent = "";
  $("welcome").hidden = true;
  $("reviewer").hidden = $("tally").hidden = false;
  drawProgress();
  if (entries.length) await show(nextOpen(-1) ?? 0);
}

// Goes round the end, and is undefined if nothing else is open.
function nextOpen(after) {
  const later = entries.findIndex((entry, index) => index > after && isOpen(entry));
  const found = later < 0 ? entries.findIndex(isOpen) : later;
  return found < 0 || found === after ? undefined : found;
}

async function show(index) {
  const entry = entries[index];
  if (!entry) return;
  if (index !== position) await saveNote();
  const item = await prefetched.get(entry.key) ?? await ask(`items/${entry.key}`);
  position = index;
  $("desk").hidden = false;
  $("position").textContent = `Item ${count(index + 1)}`;
  $("type").textContent = item.type.replaceAll("_", " ");
  $("question").textContent = item.question;
  $("answer").textContent = item.answer;
  $("note").value = entry.draft ?? entry.note;
  $("panel").scrollTo(0, 0);
  drawVerdict();
  showDocument(item);
  $("sheet").focus({preventScroll: true});
  const coming = new Set([entries[index + 1], entries[nextOpen(index)]].filter(Boolean));
  prefetched = new Map([...coming].map(({key}) => [key, prefetch(key)]));
}

async function prefetch(key) {
  // A failure is reported when the item is asked for in earnest.
  const item = await ask(`items/${key}`).catch(() => null);
  if (item) prefetchDocument(item);
  return item;
}

function drawProgress() {
  const done = entries.filter(entry => !isOpen(entry)).length;
  const others = skipped ? ` · ${count(skipped)} decided by others` : "";
  $("progress").textContent = `${count(done)} of ${count(entries.length)} reviewed${others}`;
  $("bar").value = entries.length ? done / entries.length : 1;
  $("finished").hidden = done < entries.length;
}

function drawVerdict() {
  const entry = entries[position];
  const verdict = isOpen(entry) ? "No verdict yet" : entry.accepted ? "You accepted" : "You rejected";
  $("verdict").textContent = verdict + ($("note").value === entry.note ? "" : " · note not saved");
  $("accept").setAttribute("aria-pressed", entry.accepted === true);
  $("reject").setAttribute("aria-pressed", entry.accepted === false);
}

// The server refuses it if another tab has changed the verdict that this one shows.
function send(entry, accepted, note) {
  const body = JSON.stringify({reviewer, accepted, note, seen: [entry.accepted, entry.note]});
  return ask(`reviews/${entry.key}`, {method: "PUT", body, keepalive: true});
}

async function save(index, {accepted, note}) {
  const entry = entries[index];
  $("status").textContent = "Saving…";
  try {
    const {stored} = await send(entry, accepted, note);
    if (stored) {
      Object.assign(entry, stored);
      if (index === position) $("note").value = entry.draft ?? entry.note;
      drawProgress();
      drawVerdict();
      const there = isOpen(entry) ? "withdrew your verdict on" : entry.accepted ? "accepted" : "rejected";
      throw new Error(`You ${there} it in another tab${entry.note && `, noting “${entry.note}”`}. To change that, decide again.`);
    }
  } catch (error) {
    $("status").textContent = "Not saved";
    throw new Error(`Your verdict on item ${count(index + 1)} was not saved. ${error.message}`);
  }
  Object.assign(entry, {accepted, note});
  setDraft(entry, undefined);
  if (index === position && accepted !== null) $("note").value = note;
  const outcome = accepted === null ? "open again" : accepted ? "accepted" : "rejected";
  $("status").textContent = `Saved: item ${count(index + 1)} ${outcome}`;
  drawProgress();
  drawVerdict();
}

async function record(accepted) {
  const before = {...entries[position]};
  const note = accepted === null ? "" : $("note").value;
  if (accepted === null && isOpen(before)) return;
  await save(position, {accepted, note});
  undoable.push({index: position, before});
}

async function saveNote() {
  if (hasNewNote()) await record(entries[position].accepted);
}

async function decide(accepted) {
  if (performance.now() - decidedAt < READING_MS) return;
  await record(accepted);
  await show(nextOpen(position));
  decidedAt = performance.now();
  for (const id of ["accept", "reject"]) {
    $(id).setAttribute("aria-disabled", true);
    setTimeout(() => $(id).removeAttribute("aria-disabled"), READING_MS);
  }
}

async function undo() {
  if (!undoable.length) return;
  const {index, before} = undoable.at(-1);
  await save(index, before);
  undoable.pop();
  // A note typed for an undone verdict stays for the next one.
  setDraft(entries[index], isOpen(before) ? before.draft : undefined);
  await show(index);
}

const actions = {
  accept: () => exclusively(() => decide(true)),
  reject: () => exclusively(() => decide(false)),
  withdraw: () => exclusively(() => record(null)),
  undo: () => exclusively(undo),
  previous: () => exclusively(() => show(position - 1)),
  next: () => exclusively(() => show(position + 1)),
  nextOpen: () => exclusively(() => show(nextOpen(position))),
  rename: () => exclusively(askName),
  note: () => busy || $("note").focus(),
  choosePage: () => { $("page").focus(); $("page").select(); },
  previousPage: () => turnBy(-1),
  nextPage: () => turnBy(1),
  nextEvidence,
  zoomIn: () => zoomBy(1),
  zoomOut: () => zoomBy(-1),
  fit: () => zoomBy(-Infinity),
};
// By the key's place and not its letter, which in Korean input mode is ㅁ for A.
const KEYS = {
  KeyA: "accept", KeyR: "reject", KeyW: "withdraw", KeyU: "undo", KeyN: "note",
  ArrowLeft: "previous", ArrowRight: "next", KeyO: "nextOpen",
  ArrowUp: "previousPage", ArrowDown: "nextPage", KeyE: "nextEvidence", KeyG: "choosePage",
  Equal: "zoomIn", NumpadAdd: "zoomIn", Minus: "zoomOut", NumpadSubtract: "zoomOut", Digit0: "fit", Numpad0: "fit",
};
const SCROLLS = {ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1]};
const ONCE_A_PRESS = new Set(["accept", "reject", "withdraw", "undo"]);

function onFieldKey(event) {
  // An Enter that ends a Korean syllable is the input method's.
  if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
  if (event.target === $("page")) goTo(event.key === "Enter" ? Number($("page").value) : undefined);
  $("sheet").focus();
}

document.addEventListener("keydown", event => {
  if ($("desk").hidden || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input")) return onFieldKey(event);
  const action = KEYS[event.code];
  if (!action) return;
  event.preventDefault();
  if (event.shiftKey && SCROLLS[event.code]) scrollBy(...SCROLLS[event.code]);
  else if (!(event.repeat && ONCE_A_PRESS.has(action))) actions[action]();
});

document.addEventListener("click", event => {
  const button = event.target.closest("header button, main button");
  if (!button) return;
  // Left in focus, Accept would answer to Space and to a held Enter.
  $("sheet").focus({preventScroll: true});
  const {action} = button.dataset;
  const isDoubleClick = event.detail > 1;
  if (action && !(isDoubleClick && ONCE_A_PRESS.has(action))) actions[action]();
});

$("note").addEventListener("input", () => {
  setDraft(entries[position], $("note").value);
  drawVerdict();
});

// A button that takes the focus does the saving itself, and must not find the page busy.
$("note").addEventListener("blur", event => {
  if (hasNewNote() && !event.relatedTarget?.matches("[data-action]")) exclusively(saveNote);
});

addEventListener("pagehide", () => {
  if (hasNewNote()) send(entries[position], entries[position].accepted, $("note").value);
});

$("welcome").addEventListener("submit", event => {
  event.preventDefault();
  exclusively(() => begin($("name").value));
});

exclusively(async () => {
  const setup = await ask("setup");
  $("output").textContent = setup.output;
  $("reviewer").disabled = setup.reviewer !== null;
  const name = setup.reviewer ?? sessionStorage.getItem(NAME_SLOT) ?? localStorage.getItem(NAME_SLOT);
  await (name ? begin(name) : askName());
});
