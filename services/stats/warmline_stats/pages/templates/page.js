const REFRESH_MS = 4000;
let shown = "";

function fillInOrigin() {
  const base = location.origin + location.pathname.replace(/\/cache-stats\/?$/, "");
  for (const slot of document.querySelectorAll(".origin")) slot.textContent = base;
}

// Swaps the content, keeping open rows open and the keyboard's place.
function show(html) {
  const page = new DOMParser().parseFromString(html, "text/html");
  const [before, after] = [document, page].map((each) => each.querySelector("main"));
  for (const row of before.querySelectorAll("details[open]")) page.getElementById(row.id)?.toggleAttribute("open");
  const identity = (control) => control.getAttribute("href") ?? control.parentElement?.id;
  const focused = before.contains(document.activeElement) && identity(document.activeElement);
  before.replaceWith(after);
  [...after.querySelectorAll("a, summary")].find((each) => identity(each) === focused)?.focus({ preventScroll: true });
  document.title = page.title;
  shown = html;
  fillInOrigin();
}

async function refresh() {
  const offline = document.getElementById("offline");
  try {
    if (document.hidden || !getSelection().isCollapsed) return;
    const address = location.origin + location.pathname + location.search;
    const response = await fetch(address, { signal: AbortSignal.timeout(15000) });
    const html = await response.text();
    if (response.ok && html !== shown) show(html);
    offline.hidden = response.ok;
  } catch {
    offline.hidden = false;
  } finally {
    setTimeout(refresh, REFRESH_MS);
  }
}

fillInOrigin();
setTimeout(refresh, REFRESH_MS);
