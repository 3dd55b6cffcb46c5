// The document beside the question: one page at a time, fetched when it is needed.

export const $ = id => document.getElementById(id);

const ZOOMS = [1, 1.25, 1.5, 2, 3, 4];
const SCROLL_SHARE = 0.25;

let item, page, zoomStep = 0;

const address = (of, number) => `pages/${of.page_set}/${number}`;
const evidenceOf = of => of.pages.filter(number => of.evidence_pages.includes(number));
const openingPage = of => evidenceOf(of)[0] ?? of.pages[0];
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

function pageButton(number) {
  const className = item.evidence_pages.includes(number) ? "evidence" : "";
  return element("button", {textContent: number, value: number, className, tabIndex: -1, onclick: () => goTo(number)});
}

function prefetch(of, number) {
  if (number !== undefined) element("img", {src: address(of, number)});
}

export function prefetchDocument(next) {
  prefetch(next, openingPage(next));
}

export function showDocument(shown) {
  item = shown;
  $("document-name").textContent = item.document;
  $("last-page").textContent = `of ${item.pages.at(-1)}`;
  $("rail").replaceChildren(...item.pages.map(pageButton));
  $("evidence").replaceChildren(...evidenceOf(item).map(pageButton));
  zoomBy(0);
  goTo(openingPage(item));
}

// A page that the document lacks leaves the present one showing.
export function goTo(number) {
  if (item.pages.includes(number)) page = number;
  const isEvidence = item.evidence_pages.includes(page);
  $("page").value = page;
  $("is-evidence").hidden = !isEvidence;
  for (const button of document.querySelectorAll("#rail button, #evidence button")) {
    button.setAttribute("aria-current", Number(button.value) === page);
  }
  $("rail").querySelector("[aria-current=true]").scrollIntoView({block: "nearest"});
  if (page === number) drawPage(isEvidence);
}

function drawPage(isEvidence) {
  // The old page goes at once, so that it is never taken for the new one. A late image replaces nothing.
  const waiting = element("p", {textContent: `Loading page ${page}…`});
  const broken = element("p", {className: "broken", textContent: `Page ${page} could not be loaded.`});
  const image = element("img", {src: address(item, page), alt: `Page ${page}`, className: isEvidence ? "evidence" : ""});
  image.onload = () => {
    image.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
    if (!waiting.isConnected) return;
    waiting.replaceWith(image);
    centre();
    prefetch(item, item.pages[item.pages.indexOf(page) + 1]);
  };
  image.onerror = async () => {
    waiting.replaceWith(broken);
    // An image element cannot read the server's reason.
    const reply = await fetch(image.src).catch(() => null);
    if (reply && !reply.ok) broken.append(` ${await reply.text()}`);
  };
  $("sheet").replaceChildren(waiting);
  $("sheet").scrollTo(0, 0);
}

export function turnBy(step) {
  goTo(item.pages[item.pages.indexOf(page) + step]);
}

export function nextEvidence() {
  const evidence = evidenceOf(item);
  goTo(evidence.find(number => number > page) ?? evidence[0]);
}

export function zoomBy(steps) {
  zoomStep = Math.min(Math.max(zoomStep + steps, 0), ZOOMS.length - 1);
  $("sheet").style.setProperty("--zoom", ZOOMS[zoomStep]);
  $("zoom").textContent = zoomStep ? `${ZOOMS[zoomStep] * 100}%` : "Fit";
  centre();
}

function centre() {
  $("sheet").scrollLeft = ($("sheet").scrollWidth - $("sheet").clientWidth) / 2;
}

export function scrollBy(across, down) {
  const sheet = $("sheet");
  sheet.scrollBy(across * SCROLL_SHARE * sheet.clientWidth, down * SCROLL_SHARE * sheet.clientHeight);
}
