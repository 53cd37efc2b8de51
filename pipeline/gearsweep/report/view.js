// What the reader has chosen to see. It lives in the address, so links, reload and Back keep it.

const view = {
  get: (key) => view.params().get(key) ?? "",
  getAll: (key) => view.params().getAll(key),
  params: () => new URLSearchParams(location.hash.slice(1)),
  watchers: [],

  // Draws now, and again whenever one of these keys changes.
  watch(keys, draw) {
    let drawn;
    const check = () => {
      const now = JSON.stringify(keys.map(view.getAll));
      if (now !== drawn) draw();
      drawn = now;
    };
    view.watchers.push(check);
    check();
  },

  // Each value is a string or a list of them. An empty one takes its key out.
  set(changes, { replace = false } = {}) {
    const params = view.params();
    for (const [key, value] of Object.entries(changes)) {
      params.delete(key);
      for (const each of [value].flat()) if (each) params.append(key, each);
    }
    history[replace ? "replaceState" : "pushState"](null, "", `#${params}`);
    view.redraw();
  },
  redraw: () => view.watchers.forEach((check) => check()),
};
addEventListener("hashchange", view.redraw);

const EVERY_MODEL = { search: "", show: "", cause: "", op: "", model: "", open: "" };

// Narrows the table of models, and takes the reader and the keyboard there.
function jump(selection) {
  view.set({ ...EVERY_MODEL, ...selection });
  const table = document.getElementById("models");
  (table.querySelector(".disclose") ?? table.querySelector("input")).focus({ preventScroll: true });
  table.scrollIntoView();
}

// Takes the reader and the keyboard to the model that the address opens, or else to the table.
function followLink() {
  const table = document.getElementById("models");
  const name = view.getAll("open").at(-1);
  const button = [...table.querySelectorAll(".disclose")].find((each) => each.textContent === name);
  button?.focus({ preventScroll: true });
  if (Object.keys(EVERY_MODEL).some(view.get)) (button?.closest("tr") ?? table).scrollIntoView();
}

const jumpTo = (name) => jump({ model: name, open: name });
const modelLink = (name) =>
  h("button", { class: "link", title: name, onclick: () => jumpTo(name) }, name);

// A row of buttons, one of which is the value of a key. Each choice is [value, label, count].
function choices(key, label, options, also = {}) {
  const buttons = options.map(([value, text, count]) =>
    h(
      "button",
      { value, onclick: () => view.set({ ...also, [key]: value }) },
      `${text} ${number(count)}`,
    ),
  );
  view.watch([key], () => {
    for (const each of buttons) each.setAttribute("aria-pressed", each.value === view.get(key));
  });
  return h("div", { class: "tools filters", role: "group", "aria-label": label }, buttons);
}
