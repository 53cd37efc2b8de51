// The table of models.

const NAME_ORDER = new Intl.Collator("en", { numeric: true });

const gearsMost = (model, column) => {
  const values = model.gears.map((gear) => gear[column]).filter((value) => value != null);
  return values.length ? most(values) : null;
};
const weakestVerdict = ({ gears }) =>
  VERDICTS.find((verdict) => gears.some((gear) => gear.verification === verdict));

function statusBadges(model) {
  return [
    badge(words(model.error_kind ?? model.status), TONES[model.status]),
    model.known_failure && badge("known"),
    model.regressed && badge("regression", "bad"),
  ];
}

function gearCount({ gears }) {
  const working = gears.filter((gear) => gear.status === "ok").length;
  return working === gears.length ? number(working) : `${working} of ${gears.length}`;
}

const numeric = (title, value, format) => ({
  title,
  value,
  numeric: true,
  show: (model) => format(value(model)),
});
const MODEL_COLUMNS = [
  { title: "Model", value: (model) => model.rank },
  {
    title: "Status",
    value: (model) => -2 * model.regressed - (model.status !== "ok"),
    show: statusBadges,
  },
  {
    title: "Verification",
    value: (model) => (model.verdict ? VERDICTS.indexOf(model.verdict) : null),
    show: (model) => model.verdict && badge(model.verdict),
  },
  { title: "Gears", value: (model) => model.gears.length, numeric: true, show: gearCount },
  numeric("Nodes", (model) => gearsMost(model, "nodes"), number),
  numeric("Conversions", (model) => gearsMost(model, "conversions"), number),
  numeric(
    "Dynamic",
    (model) => gearsMost(model, "dynamic_tensors"),
    (count) => number(count || null),
  ),
  numeric("Size", (model) => model.source_bytes, bytes),
  numeric("Time", (model) => model.seconds, duration),
];

// Holds each thing as the page spells it, and as the tables and `diff` do.
function searchText(model) {
  const untyped = (text) => text?.replace(/: \w+\[/g, "[");
  const rows = [model, ...model.gears, ...model.backends];
  const kinds = [...model.changes.map(({ kind }) => kind), ...rows.map((row) => row.error_kind)];
  const texts = [
    ...[model.model, model.status, model.format],
    ...[model.regressed && "regression", model.known_failure && "known"],
    ...kinds.flatMap((kind) => (kind ? [kind, words(kind)] : [])),
    ...rows.flatMap((row) => [row.error, row.verification, row.backend]),
    ...model.gears.flatMap((gear) => [gear.inputs, untyped(gear.inputs)]),
  ];
  return folded(texts.filter(Boolean).join("\n"));
}

// As the address spells it: `size` is ascending, and `-size` descending.
function sorting() {
  const text = view.get("sort");
  const column = MODEL_COLUMNS.find(({ title }) => title.toLowerCase() === text.replace("-", ""));
  return [column ?? MODEL_COLUMNS[1], text.startsWith("-") ? -1 : 1];
}

function sortBy(column) {
  const [current, direction] = sorting();
  const descends = column === current ? direction > 0 : column.numeric;
  view.set({ sort: (descends ? "-" : "") + column.title.toLowerCase() });
}

function modelTable(models, filters, { failures, blockers }) {
  models
    .toSorted((a, b) => NAME_ORDER.compare(a.model, b.model))
    .forEach((model, rank) => (model.rank = rank));
  const filter = () => filters.find(({ key }) => key === view.get("show"));
  let openers = [];

  // Under a filter of gears every model starts open, and `open` lists those that were closed.
  function rows(model) {
    const button = h("button", { class: "disclose" }, model.model);
    const figures = [bytes(model.source_bytes), duration(model.seconds)].filter(Boolean);
    const name = [button, h("small", { class: "narrow" }, figures.join(" · "))];
    const cells = MODEL_COLUMNS.map(({ show, numeric }) =>
      h("td", { class: numeric && "numeric" }, show ? show(model) : name),
    );
    const details = h("div", { class: "scroll" });
    const holder = h("tr", { class: "details" }, h("td", { colspan: cells.length }, details));
    const follow = (toggled) => {
      holder.hidden = toggled.includes(model.model) === Boolean(filter()?.table);
      button.setAttribute("aria-expanded", !holder.hidden);
      if (!holder.hidden && !details.firstChild)
        fill(details, {}, modelDetails(model, filter()));
    };
    const onclick = () => {
      const toggled = new Set(view.getAll("open"));
      if (!toggled.delete(model.model)) toggled.add(model.model);
      view.set({ open: [...toggled] });
    };
    openers.push(follow);
    follow(view.getAll("open"));
    return [h("tr", { class: "model", onclick }, cells), holder];
  }

  function selected() {
    const terms = folded(view.get("search")).split(/\s+/).filter(Boolean);
    const group = failures[view.get("cause")] ?? blockers.find(({ op }) => op === view.get("op"));
    const named = view.get("model") ? [view.get("model")] : group?.models;
    const [names, { count } = {}] = [named && new Set(named), filter()];
    return models.filter(
      (model) =>
        (!names || names.has(model.model)) &&
        (!count || count(model)) &&
        terms.every((term) => (model.text ??= searchText(model)).includes(term)),
    );
  }

  function refresh() {
    const [column, direction] = sorting();
    const keyed = selected().map((model) => [column.value(model), model]);
    keyed.sort(
      ([a, first], [b, second]) =>
        (a == null) - (b == null) || direction * (a - b) || first.rank - second.rank,
    );
    const toggled = view.getAll("open");
    openers = [];
    // A link must show the model that it opens, however far down that is.
    const needed = keyed.findLastIndex(([, model]) => toggled.includes(model.model)) + 1;
    list.show(
      keyed.map(([, model]) => model),
      needed,
    );
    search.value = view.get("search");
    reset.hidden = keyed.length === models.length && !filter();
    count.textContent = reset.hidden
      ? ""
      : `${number(keyed.length)} of ${counted(models.length, "model")}`;
    MODEL_COLUMNS.forEach((each, i) => {
      const order = direction > 0 ? "ascending" : "descending";
      head[i].setAttribute("aria-sort", each === column ? order : "none");
    });
  }

  const body = h("tbody");
  const list = pager(body, 100, rows);
  const count = h("span", { id: "count", role: "status" });
  const reset = h("button", { class: "link", onclick: () => jump({}) }, "Show all");
  const placeholder = "Search names, errors, verdicts and input shapes";
  // One search is one step for Back, however many letters it has.
  const oninput = () =>
    view.set({ search: search.value, model: "", cause: "", op: "" }, { replace: view.get("search") });
  const search = h("input", { type: "search", placeholder, "aria-label": placeholder, oninput });
  const head = MODEL_COLUMNS.map((column) =>
    h(
      "th",
      { class: column.numeric && "numeric", onclick: () => sortBy(column) },
      h("button", {}, column.title),
    ),
  );
  view.watch(["search", "show", "cause", "op", "model", "sort"], refresh);
  view.watch(["open"], () => openers.forEach((follow) => follow(view.getAll("open"))));

  // A link may arrive in a tab that is open already.
  addEventListener("hashchange", () => {
    if (view.get("open")) refresh();
    followLink();
  });

  const worrying = filters.filter(({ total, tone }) => total && tone !== "good");
  const options = worrying.map(({ key, title, total }) => [key, title, total]);
  return section(
    "models",
    "Models",
    "nodes, conversions and dynamic tensors are the most in any gear",
    h("div", { class: "tools" }, search, count, reset),
    options.length > 0 &&
      choices("show", "Filters", [["", "all", models.length], ...options], EVERY_MODEL),
    h(
      "div",
      { class: "card scroll" },
      h("table", {}, h("thead", {}, h("tr", {}, head)), body),
      list.button,
    ),
  );
}
