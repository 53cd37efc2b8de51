// The page as a whole: the totals, what changed, why models fail, the charts and the models.

const MOST_NAMED = 6;

function records(columns) {
  const names = Object.keys(columns);
  return columns.model.map((_, index) => {
    const record = { index };
    for (const name of names) record[name] = columns[name][index];
    return record;
  });
}

function readModels(data) {
  const models = new Map();
  const add = (model) => {
    const folder = `${data.location}/models/${model.model}`;
    models.set(model.model, { ...model, folder, gears: [], backends: [], changes: [], spans: [] });
  };
  for (const part of data.parts)
    for (const model of records(part.models)) {
      const stages = Object.entries(part.stages).map(([stage, all]) => [stage, all[model.index]]);
      add({ ...model, stages });
    }
  for (const change of data.baseline?.changes ?? []) {
    if (!models.has(change.model)) add({ model: change.model, status: "missing", stages: [] });
    models.get(change.model).changes.push(change);
  }
  for (const table of ["gears", "backends"])
    for (const row of data.parts.flatMap((part) => records(part[table])))
      models.get(row.model)[table].push(row);
  for (const [name, worker, started, seconds] of data.parts.flatMap((part) => part.spans))
    models.get(name).spans.push({ model: models.get(name), worker, started, seconds });
  for (const [name, number, what] of data.parts.flatMap((part) => part.kept))
    (models.get(name).gears[number].kept ??= new Set()).add(what);
  for (const model of models.values()) {
    // The tables have a compiler's log on its gear's row, but it belongs beside its error.
    for (const row of model.backends.filter((row) => row.backend === "compile" && row.error)) {
      row.log ??= model.gears[row.gear].log;
      model.gears[row.gear].log = null;
    }
    model.verdict = weakestVerdict(model);
    model.regressed = model.changes.some((change) => change.regression);
  }
  return [...models.values()];
}

const tile = (title, value, note, meter) =>
  h(
    "div",
    { class: "card tile" },
    h("span", {}, title),
    h("strong", {}, value),
    meter,
    h("small", {}, note),
  );

// A total split into parts, each of which leads to its rows.
function splitTile(title, filters) {
  const parts = filters.filter(({ total }) => total);
  const segments = parts.map(({ total, tone }) => h("i", { class: tone, style: `flex: ${total}` }));
  const links = parts.map(({ key, label, total }, index) => [
    index > 0 && " · ",
    h("button", { class: "link", onclick: () => jump({ show: key }) }, `${number(total)} ${label}`),
  ]);
  const all = sum(parts.map(({ total }) => total));
  return tile(title, number(all), links, h("div", { class: "meter" }, segments));
}

function tiles({ totals, unlisted }, models, filters) {
  const busy = duration(busySpans(models.flatMap((model) => model.spans)).length);
  return h(
    "div",
    { class: "tiles", id: "totals" },
    [...filters].map(([title, group]) => title && splitTile(title, group)),
    tile("Written", bytes(totals.output_bytes), `from ${bytes(totals.source_bytes)} of models`),
    tile("Time", duration(totals.seconds), `of work${unlisted ? "" : `, done in ${busy}`}`),
  );
}

const unlistedNote = (unlisted, models) =>
  h(
    "p",
    { class: "card notice", id: "unlisted" },
    `This page lists ${counted(models.length, "model")}, regressions and failures first, `,
    `and leaves out ${number(unlisted)}. Its totals count every model, but its lists, search `,
    "and charts have only those. The Parquet tables and gearsweep diff have the rest.",
  );

const changeRow = (change) =>
  h(
    "tr",
    {},
    h("td", {}, changeBadge(change)),
    h("td", { class: "name" }, modelLink(change.model)),
    h("td", { class: "detail" }, arrows(change.detail), touchedGears(change)),
    h("td", { class: "cause" }, arrows(change.cause)),
  );

const regressedText = (count) => `${counted(count, "model")} with regressions`;

function changesSection({ name, libraries, changes, changed, regressed }) {
  const title = `Changes since ${name}`;
  if (!changed)
    return section("changes", title, "", h("div", { class: "card" }, noData("Nothing changed.")));
  const others = changed - regressed;
  const note = `${regressedText(regressed)}, ${number(others)} with other changes only`;
  const upgrades = paragraphs("note", [libraries && `Libraries: ${arrows(libraries)}`]);
  const head = ["Change", "Model", "Detail", "What differs"].map((text) => h("th", {}, text));
  const body = h("tbody");
  const list = pager(body, 10, changeRow);
  // A button for each kind of change, so that many of one kind cannot bury the others.
  const kinds = new Map([["", changes], ...Map.groupBy(changes, (change) => change.kind)]);
  const options = [...kinds].map(([kind, some]) => [kind, words(kind || "all"), some.length]);
  view.watch(["change"], () => list.show(kinds.get(view.get("change")) ?? changes));
  const table = h("table", { class: "stacks" }, h("thead", {}, h("tr", {}, head)), body);
  return section(
    "changes",
    title,
    note,
    changes.length > 10 && choices("change", "Kinds of change", options),
    h("div", { class: "card scroll" }, table, list.button),
    upgrades,
  );
}

function failureGroup({ kind, cause, ops, example, reproduce, count, models, gears, known }, index) {
  const counts = [
    counted(count, "model"),
    gears && counted(gears, "gear"),
    known && `${known} known`,
  ];
  const all = h(
    "button",
    { class: "link", onclick: () => jump({ cause: `${index}` }) },
    `List ${models.length === count ? "all " : ""}${number(models.length)}`,
  );
  const message = ops.length || count > 1 ? cause : example;
  return h(
    "details",
    { class: "failure" },
    h(
      "summary",
      {},
      badge(words(kind), "bad"),
      h("span", { class: "message" }, message),
      h("span", { class: "value" }, counts.filter(Boolean).join(" · ")),
    ),
    h(
      "p",
      { class: "names" },
      models.slice(0, MOST_NAMED).map(modelLink),
      models.length > 1 && all,
    ),
    message !== example && paragraphs("note", [`In ${models[0]}: ${example}`]),
    command(reproduce),
  );
}

function failuresSection({ failures: groups, causes }) {
  const list = h("div");
  const more = pager(list, 10, (group) => failureGroup(group, groups.indexOf(group))).show(groups);
  return section(
    "failures",
    "Why models fail",
    counted(causes, "cause"),
    h("div", { class: "card" }, list, more),
  );
}

function blockersSection(blockers) {
  const row = ({ op, fates, count, models }) =>
    h(
      "tr",
      {},
      h("td", {}, h("button", { class: "link", onclick: () => jump({ op }) }, op)),
      h("td", { class: "numeric" }, counted(count, "model")),
      h("td", { class: "cause" }, fates.join(", ")),
      h("td", {}, h("div", { class: "names" }, models.slice(0, MOST_NAMED).map(modelLink))),
    );
  const body = h("tbody");
  const more = pager(body, 10, row).show(blockers);
  const table = h("div", { class: "card scroll" }, h("table", { class: "stacks" }, body), more);
  return section("blockers", "Not on the NPU", "the operators that block the most models", table);
}

function about({ versions, settings }) {
  const libraries = Object.entries(versions).map((pair) => pair.join(" "));
  const config = h(
    "details",
    {},
    h("summary", {}, "Settings"),
    h("pre", {}, JSON.stringify(settings, null, 2)),
  );
  return h(
    "footer",
    {},
    h("p", {}, libraries.join(" · ")),
    Object.keys(settings).length > 0 && config,
  );
}

function headline(data) {
  const { models, gears, finished } = data.totals;
  const total = (rows, test) => sum(rows.filter(test).map((row) => row.count));
  const failed = total(models, (model) => model.status === "failed");
  const passed = total(gears, (gear) => gear.verification === "passed");
  const unproved = total(gears, (gear) => gear.status === "ok" && gear.verification !== "passed");
  const regressed = data.baseline?.regressed;
  const when = { dateStyle: "medium", timeStyle: "short" };
  return [
    h("h1", {}, h("span", {}, "gearsweep"), data.name),
    regressed
      ? badge(regressedText(regressed), "bad")
      : data.baseline && !data.warnings.length && badge("no regressions", "good"),
    failed
      ? badge(`${counted(failed, "model")} failed`, "bad")
      : data.complete && badge("every model is ok", unproved ? "plain" : "good"),
    unproved > 0 &&
      badge(passed ? `${counted(unproved, "gear")} not proved` : "no gear is proved", "warn"),
    finished > 0 && h("time", {}, new Date(1000 * finished).toLocaleString(undefined, when)),
  ];
}

function main() {
  const data = JSON.parse(document.getElementById("data").textContent);
  const models = readModels(data);
  const filters = filtersOf(data);
  const table = modelTable(models, [...filters.values()].flat(), data);
  const charts = [stageChart, conversionChart, sizeChart, timelineChart].map((draw) => draw(models));
  document.title = `${data.name} · gearsweep`;
  fill(document.getElementById("header"), {}, headline(data));
  fill(document.getElementById("main"), {}, [
    data.warnings.map((text) => h("p", { class: "card alert", role: "alert" }, text)),
    data.unlisted > 0 && unlistedNote(data.unlisted, models),
    tiles(data, models, filters),
    data.baseline && changesSection(data.baseline),
    data.failures.length > 0 && failuresSection(data),
    data.blockers.length > 0 && blockersSection(data.blockers),
    h("section", { id: "charts", class: "charts" }, charts),
    table,
    about(data),
  ]);
  followLink();
}

main();
