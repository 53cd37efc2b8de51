// What a model's row opens into: its facts, its changes, its gears and what back ends made of them.

const percent = (share) => (share == null ? "" : `${+(100 * share).toFixed(1)}%`);
const lines = (texts) => texts.map((text) => h("div", {}, text));
const ports = (text) => (text ? lines(text.split("; ")) : "");
const resultBadge = (row) =>
  row.error_kind ? badge(words(row.error_kind), "bad") : badge(row.verification);
const statusBadge = (gear) => badge(words(gear.error_kind ?? gear.status), TONES[gear.status]);

// Marks the line that the error ends with.
function logOf(text, error) {
  if (!text) return null;
  const all = text.split(/(?<=\n)/);
  const cause = all.findIndex((line) => line.trim() && error?.endsWith(`: ${line.trim()}`));
  const shown = all.map((line, at) => (at === cause ? h("mark", {}, line) : line));
  const log = h("pre", { class: "log", tabindex: 0, "aria-label": "Log" }, shown);
  requestAnimationFrame(() => (log.scrollTop = log.querySelector("mark")?.offsetTop ?? 0));
  return log;
}

const GEAR_COLUMNS = [
  ["Gear", "", (gear) => `${gear.gear}`],
  ["Status", "", statusBadge],
  ["Verification", "", (gear) => badge(gear.verification)],
  ["Inputs", "ports", (gear) => ports(gear.inputs)],
  ["Outputs", "ports", (gear) => ports(gear.outputs)],
  ["Largest error", "numeric", (gear) => `${gear.max_error ?? ""}`],
  ["Nodes", "numeric", (gear) => number(gear.nodes)],
  ["Conversions", "numeric", conversionsText],
  // Release 0.1.0 wrote 0 where these two are unknown.
  ["FLOPs", "numeric", (gear) => operations(gear.flops || null)],
  ["Activations", "numeric", (gear) => bytes(gear.peak_activation_bytes || null)],
];
const BACKEND_COLUMNS = [
  ["Gear", "", (row) => `${row.gear}`],
  ["Back end", "", (row) => [row.backend, row.version].filter(Boolean).join(" ")],
  ["Result", "", resultBadge],
  ["On the CPU", "numeric", (row) => number(row.cpu_nodes?.length)],
  ["Largest error", "numeric", (row) => `${row.max_error ?? ""}`],
  ["Latency", "numeric", (row) => duration(row.latency_seconds)],
  ["Metrics", "ports", (row) => lines(row.metrics.map((pair) => pair.join(" ")))],
];

function conversionsText({ conversions_before: before, conversions: after }) {
  return before == null || before === after
    ? number(after)
    : `${number(before)} → ${number(after)}`;
}

const doubt = (row) =>
  row.verification_reason &&
  !row.error?.includes(row.verification_reason) &&
  row.verification_reason !== "the gear failed first" && `${row.verification}: ${row.verification_reason}`;

function gearNotes(gear) {
  const causes = gear.dynamic_causes.length ? `: ${gear.dynamic_causes.join("; ")}` : "";
  const dynamic = `${counted(gear.dynamic_tensors, "tensor")} stayed dynamic${causes}`;
  const kept = gear.kept && `kept from an earlier run: its ${[...gear.kept].join(" and its ")}`;
  return [
    doubt(gear),
    gear.context && stepNote(gear),
    gear.tail_path && `the host runs its tail, ${gear.tail_path}`,
    ...nodeNotes(gear.blocked_nodes, ({ op, fate, reason }) => `${op}, ${FATES[fate]}: ${reason}`),
    gear.dynamic_tensors && dynamic,
    kept,
    ...gear.notes,
    ...precisionNotes(gear),
  ];
}

const FATES = { refused: "which the target refuses", cpu: "on the CPU", wrong: "which it gets wrong" };

const stepNote = ({ context, chunk }) =>
  chunk
    ? `a step gear for ${counted(chunk, "new token")}, in a context of ${number(context)}`
    : "turns the encoder's states into rows for the step gears";

// One line for the nodes of which the same is said.
const nodeNotes = (nodes, said) =>
  [...Map.groupBy(nodes ?? [], said)].map(
    ([text, alike]) => `${number(alike.length)} × ${text} (${alike.map(({ name }) => name).join(", ")})`,
  );

const backendNotes = (row) => [doubt(row), ...nodeNotes(row.cpu_nodes, ({ type }) => `${type} on the CPU`)];

function precisionNotes(gear) {
  if (!gear.precision) return [];
  const shares = `${percent(gear.narrow_weight_share)} of weights and ${percent(gear.narrow_flop_share)} of FLOPs`;
  const kept = gear.kept_nodes.map(({ op, name, reason }) => `${op} ${name} stays float32: ${reason}`);
  return [`${gear.precision} for ${shares}`, ...kept];
}

// A note that every row has is shown once, below them.
function rowTable(rows, columns, notesOf) {
  if (!rows.length) return null;
  const notes = rows.map((row) => notesOf(row).filter(Boolean));
  const shared = notes[0].filter((note) => notes.every((others) => others.includes(note)));
  const drawn = rows.map((row, index) => {
    const cells = columns.map(([title, kind, show]) =>
      h("td", { class: kind, "data-title": title }, show(row)),
    );
    const own = notes[index].filter((note) => !shared.includes(note));
    const remarks = [...paragraphs("error", [row.error]), logOf(row.log, row.error), ...paragraphs("note", own)];
    const remark = h("td", { colspan: cells.length - 1 }, remarks);
    return [
      h("tr", {}, cells),
      remark.hasChildNodes() && h("tr", { class: "remarks" }, h("td"), remark),
    ];
  });
  const head = columns.map(([title, kind]) => h("th", { class: kind }, title));
  const table = h(
    "table",
    { class: "gears stacks" },
    h("thead", {}, h("tr", {}, head)),
    h("tbody", {}, drawn),
  );
  return [table, ...paragraphs("note", shared)];
}

const touchedGears = ({ gears }) =>
  paragraphs("note", [gears.length > 0 && `${counted(gears.length, "gear")}: ${gears.join(" · ")}`]);

function wasteText(model) {
  const others = Object.entries({
    "powers of two": model.waste_powers_of_two,
    "one gear fewer": model.waste_one_fewer,
    "one more": model.waste_one_more,
  }).flatMap(([name, share]) => (share == null ? [] : `${name} ${percent(share)}`));
  return model.waste != null && [percent(model.waste), ...others].join(", ");
}

function float32Cure({ gears, folder }) {
  const names = [...new Set(gears.flatMap((gear) => gear.needs_float32 ?? []))];
  const where = `${counted(names.length, "node")} must stay float32. This list, for --keep_dtype, is in`;
  const note = paragraphs("note", [`${where} ${folder}/needs_float32.txt`]);
  return names.length > 0 && [note, command(names.join("\n"))];
}

function modelFacts(model) {
  const facts = Object.entries({
    "Last good outputs": model.last_good_path,
    Format: model.format,
    "Gear type": model.gear_type,
    "Expected waste": wasteText(model),
    Written: bytes(model.output_bytes),
    "Peak memory": bytes(model.peak_memory_bytes),
    Merged: model.merged_verification,
    Compiler: model.compiler_version,
    SoC: model.soc,
    "Device memory": bytes(model.device_memory_bytes),
    Stages: model.stages
      .filter(([, seconds]) => seconds >= 0.001)
      .map(([stage, seconds]) => `${stage} ${duration(seconds)}`)
      .join(", "),
  }).filter(([, value]) => value);
  const entries = facts.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)));
  return h("dl", {}, entries);
}

function modelDetails(model, filter) {
  const rows = (table) =>
    filter?.table ? (filter.table === table ? model[table].filter(filter.test) : []) : model[table];
  const isSaidBelow = [...rows("gears"), ...rows("backends")].some((row) => row.error);
  return [
    modelFacts(model),
    model.changes.map((change) => [
      h("p", { class: "change" }, changeBadge(change), arrows(change.detail)),
      ...touchedGears(change),
    ]),
    paragraphs("error", [!isSaidBelow && model.error]),
    logOf(model.log, model.error),
    paragraphs("note", model.notes ?? []),
    (model.padding ?? []).map(([safe, text]) =>
      h("p", { class: safe === false ? "error" : "note" }, `Padding ${text}`),
    ),
    command(model.reproduce),
    float32Cure(model),
    rowTable(rows("gears"), GEAR_COLUMNS, gearNotes),
    rowTable(rows("backends"), BACKEND_COLUMNS, backendNotes),
  ];
}
