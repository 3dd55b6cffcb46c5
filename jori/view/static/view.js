// Keys, copying, and a search that goes on by itself.

export const $ = id => document.getElementById(id);

// The server has escaped all text in it, and the page's policy would run no script from it anyway.
export async function fetchPart(address, signal) {
  const reply = await fetch(address, {signal});
  if (!reply.ok) throw new Error(await reply.text());
  return new DOMParser().parseFromString(await reply.text(), "text/html").body;
}

function moveBy(step) {
  const links = [...document.querySelectorAll(".cards .id")];
  const link = links[links.indexOf(document.activeElement) + step] ?? (links.includes(document.activeElement) ? null : links[0]);
  link?.focus({preventScroll: true});
  link?.closest("li").scrollIntoView({block: "nearest"});
}

// By the key's place and not its letter, which in Korean input mode is ㅓ for J.
const KEYS = {
  Slash: () => { $("search")?.focus(); $("search")?.select(); },
  KeyJ: () => moveBy(1),
  KeyK: () => moveBy(-1),
  KeyN: () => document.querySelector("[rel=next]")?.click(),
  KeyP: () => document.querySelector("[rel=prev]")?.click(),
};

document.addEventListener("keydown", event => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input:not([type=range], [type=radio]), select")) {
    if (event.key === "Escape") event.target.blur();
  } else if (KEYS[event.code]) {
    event.preventDefault();
    KEYS[event.code]();
  }
});

document.addEventListener("click", async ({target}) => {
  if (!target.dataset.copy) return;
  await navigator.clipboard.writeText($(target.dataset.copy).textContent);
  target.textContent = "Copied";
});

async function searchOn() {
  while ($("results")?.hasAttribute("data-unfinished")) {
    const page = await fetchPart(location.href);
    // Replacing the list would close an open menu, or lose a page number that is being typed.
    while (document.activeElement.matches("#results :is(select, input, button)")) {
      await new Promise(resolve => setTimeout(resolve, 200));
    }
    const focused = document.activeElement.getAttribute("href");
    for (const id of ["results", "facets"]) $(id).replaceWith(page.querySelector(`#${id}`));
    [...document.querySelectorAll("main a")].find(link => link.getAttribute("href") === focused)?.focus();
  }
}

searchOn();
