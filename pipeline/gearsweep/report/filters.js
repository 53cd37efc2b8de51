// The filters of the table, which the tiles count by. A filter of gears lists just those gears.

// A gear's status, its verdict and each back end's result are separate facts. The worst come first.
const VERDICTS = ["mismatch", "skipped", "inconclusive", "passed"];
const BACKEND_RESULTS = ["failed", ...VERDICTS.slice(1)];
const backendResult = (row) => (row.error_kind ? "failed" : row.verification);

function modelFilter(key, label, tone, test) {
  return { key, label, tone, test, count: (model) => +test(model) };
}

function rowFilter(key, label, tone, table, test) {
  return { key, label, tone, table, test, count: (model) => model[table].filter(test).length };
}

function valueFilters(name, table, values, valueOf) {
  return values.toReversed().map((value) => {
    const test = (row) => valueOf(row) === value;
    return rowFilter(`${name}-${value}`, value, TONES[value] ?? "faded", table, test);
  });
}

// Returns groups of filters by their titles, each filter with its total in the whole sweep.
function filtersOf({ totals, baseline }) {
  const failed = (model) => model.status === "failed";
  const groups = new Map([
    [
      "Models",
      [
        modelFilter("ok", "ok", "good", (model) => model.status === "ok"),
        modelFilter("failed", "failed", "bad", (model) => failed(model) && !model.known_failure),
        modelFilter("known", "known to fail", "warn", (m) => failed(m) && m.known_failure),
      ],
    ],
    ["Gears", valueFilters("gears", "gears", ["failed", "ok"], (gear) => gear.status)],
    ["Verification", valueFilters("gears", "gears", VERDICTS, (gear) => gear.verification)],
  ]);
  for (const name of new Set(totals.backends.map((row) => row.backend))) {
    const result = (row) => row.backend === name && backendResult(row);
    groups.set(`Back end ${name}`, valueFilters(name, "backends", BACKEND_RESULTS, result));
  }
  groups.set("", [
    modelFilter("regressed", "with regressions", "bad", (model) => model.regressed),
    rowFilter("not-passed", "gears not passed", "bad", "gears", (g) => g.verification !== "passed"),
  ]);
  const models = [...totals.models, { regressed: true, count: baseline?.regressed }];
  for (const [group, filters] of groups) {
    for (const filter of filters) {
      const matching = (totals[filter.table] ?? models).filter(filter.test);
      filter.total = sum(matching.map((row) => row.count));
      filter.title = `${group.toLowerCase()} ${filter.label}`.trim();
    }
  }
  return groups;
}
