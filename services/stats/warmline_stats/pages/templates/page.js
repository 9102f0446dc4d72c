const REFRESH_MS = 4000;
const [newer, offline] = ["newer", "offline"].map((id) => document.getElementById(id));
const main = () => document.querySelector("main");

// What the server last said, before the reader opened or typed anything.
let shown = main().innerHTML;
let waiting = null;
let lastTouched = 0;

function fillInOrigin() {
  const base = location.origin + location.pathname.replace(/\/cache-stats\/?$/, "");
  for (const slot of document.querySelectorAll(".origin")) slot.textContent = base;
}

const isEdited = (field) =>
  field.options ? field.value !== (field.querySelector("[selected]")?.value ?? "") : field.value !== field.defaultValue;
const editedFields = () => [...main().querySelectorAll("input, select, textarea")].filter(isEdited);

// Nothing may move under someone who is reading, pointing or typing. They get a button instead.
function isInUse() {
  return (
    scrollY > 0 ||
    Date.now() - lastTouched < REFRESH_MS ||
    !getSelection().isCollapsed ||
    main().contains(document.activeElement) ||
    main().querySelector("details[open], :is(a, summary, form, pre, table):hover") ||
    editedFields().length
  );
}

function show(page) {
  const after = page.querySelector("main");
  shown = after.innerHTML;
  for (const row of main().querySelectorAll("details")) page.getElementById(row.id)?.toggleAttribute("open", row.open);
  // A form that was typed in stays whole, with the id of the summary that it is about.
  for (const field of editedFields()) page.getElementById(field.id)?.form.replaceWith(field.form);
  main().replaceWith(after);
  document.title = page.title;
  newer.hidden = true;
  fillInOrigin();
}

async function refresh() {
  if (!main().hasAttribute("data-refreshes")) return;
  try {
    if (document.hidden) return;
    const address = location.origin + location.pathname + location.search;
    const response = await fetch(address, { headers: { accept: "text/html" }, signal: AbortSignal.timeout(15000) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const reader = (each) => each.querySelector(".who")?.textContent;
    // Signed out, here or in another tab.
    if ((response.ok || response.status === 401) && reader(page) !== reader(document)) return location.replace(address);
    offline.hidden = response.ok;
    if (!response.ok || page.querySelector("main").innerHTML === shown) return;
    waiting = page;
    if (isInUse()) newer.hidden = false;
    else show(page);
  } catch {
    offline.hidden = false;
  } finally {
    setTimeout(refresh, REFRESH_MS);
  }
}

newer.addEventListener("click", () => {
  show(waiting);
  main().tabIndex = -1;
  main().focus({ preventScroll: true });
});
addEventListener("pointermove", () => (lastTouched = Date.now()));
// Opening a form puts the cursor in it.
addEventListener("click", ({ target }) => {
  const opened = target.closest("summary.button")?.parentElement;
  if (opened) requestAnimationFrame(() => opened.querySelector("textarea, #title")?.focus());
});
fillInOrigin();
setTimeout(refresh, REFRESH_MS);
