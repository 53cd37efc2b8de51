// The four charts. A mark or a name leads to its model in the table.

const WIDTH = 560;
const HEIGHT = 200;
const MOST_BARS = 8;
const MOST_LANES = 64;

const chart = (title, note, body) =>
  h(
    "figure",
    { class: "card", "aria-label": title },
    h("figcaption", {}, title, h("small", {}, note)),
    body,
  );
const noData = (text) => h("p", { class: "empty" }, text);
const bar = (fraction, tone) =>
  h("div", { class: `bar ${tone}`, style: `width: ${(100 * fraction).toFixed(2)}%` });
const barRow = (label, bars, value) =>
  h("div", { class: "bar-row" }, label, h("div", {}, bars), h("span", { class: "value" }, value));
const markTone = (model) => (model.status === "ok" ? "mark" : "mark failed");
const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);

function stageChart(models) {
  const byStage = new Map();
  for (const [stage, seconds] of models.flatMap((model) => model.stages))
    byStage.set(stage, (byStage.get(stage) ?? 0) + seconds);
  const totals = [...byStage].sort((a, b) => b[1] - a[1]);
  const all = sum(totals.map(([, seconds]) => seconds));
  const rows = totals.map(([stage, seconds]) =>
    barRow(
      h("span", {}, stage),
      bar(seconds / totals[0][1], "accent"),
      `${duration(seconds)} · ${Math.round((100 * seconds) / all)}%`,
    ),
  );
  return chart("Time by stage", "summed over all workers", all ? rows : noData("No stage ran."));
}

function conversionChart(models) {
  const found = [];
  for (const model of models) {
    const gears = model.gears.filter((gear) => gear.conversions != null);
    const before = sum(gears.map((gear) => gear.conversions_before ?? gear.conversions));
    const after = sum(gears.map((gear) => gear.conversions));
    if (before || after) found.push({ model, before, after, peak: Math.max(before, after) });
  }
  const title = "Layout conversions";
  if (!found.length) return chart(title, "", noData("No gear has any, before or after."));
  found.sort((a, b) => b.peak - a.peak);
  const rows = found
    .slice(0, MOST_BARS)
    .map(({ model, before, after }) =>
      barRow(
        modelLink(model.model),
        [bar(before / found[0].peak, "thin faded"), bar(after / found[0].peak, "thin accent")],
        `${number(before)} → ${number(after)}`,
      ),
    );
  const total = (side) => number(sum(found.map((each) => each[side])));
  const key = (tone, side) => [h("i", { class: `key ${tone}` }), `${total(side)} ${side} `];
  return chart(title, [key("faded", "before"), key("accent", "after"), "(sums over gears)"], rows);
}

// Marks get their tooltips when they are pointed at: there may be ten thousand.
function plot(height, [across, up], guides, marks) {
  const owners = new Map(marks);
  const onclick = ({ target }) => owners.has(target) && jumpTo(owners.get(target).model);
  const onmouseover = ({ target }) => {
    const model = owners.get(target);
    if (!model || target.firstChild) return;
    const facts = [model.model, bytes(model.source_bytes), duration(model.seconds)];
    target.append(svg("title", {}, facts.filter(Boolean).join("\n")));
  };
  const axes = [label(WIDTH / 2, height + 13, "middle", across), label(0, -8, "start", up)];
  const attributes = {
    viewBox: `0 -20 ${WIDTH} ${height + 38}`,
    role: "img",
    "aria-label": `${up} against ${across}, for ${counted(new Set(owners.values()).size, "model")}`,
  };
  return svg("svg", { ...attributes, onclick, onmouseover }, axes, guides, [...owners.keys()]);
}

function logScale(values, start, end) {
  const low = Math.floor(Math.log10(least(values)));
  const high = Math.max(low + 1, Math.ceil(Math.log10(most(values))));
  const ticks = Array.from({ length: high - low + 1 }, (_, step) => 10 ** (low + step));
  const at = (value) => start + ((Math.log10(value) - low) / (high - low)) * (end - start);
  return { ticks, at };
}

function sizeChart(models) {
  const timed = models.filter((model) => model.seconds > 0 && model.source_bytes > 0);
  const title = "Time against size";
  if (!timed.length) return chart(title, "", noData("No model was timed."));
  const [left, right, top, bottom] = [52, WIDTH - 22, 8, HEIGHT - 20];
  const x = logScale(
    timed.map((model) => model.source_bytes),
    left,
    right,
  );
  const y = logScale(
    timed.map((model) => model.seconds),
    bottom,
    top,
  );
  const guides = [
    ...x.ticks.flatMap((tick) => [
      svg("line", { x1: x.at(tick), x2: x.at(tick), y1: top, y2: bottom }),
      label(x.at(tick), HEIGHT - 4, "middle", bytes(tick)),
    ]),
    ...y.ticks.flatMap((tick) => [
      svg("line", { x1: left, x2: right, y1: y.at(tick), y2: y.at(tick) }),
      label(left - 6, y.at(tick) + 4, "end", duration(tick)),
    ]),
  ];
  const r = timed.length > 500 ? 1.8 : 4;
  const dot = (model) =>
    svg("circle", {
      class: markTone(model),
      cx: x.at(model.source_bytes),
      cy: y.at(model.seconds),
      r,
    });
  timed.sort((a, b) => (b.status === "ok") - (a.status === "ok")); // Failures are drawn on top.
  const dots = timed.map((model) => [dot(model), model]);
  const drawing = plot(HEIGHT, ["size of the source", "time taken"], guides, dots);
  return chart(title, "one dot a model, failures in red", drawing);
}

// A resumed sweep keeps rows from earlier runs, so time in which no worker ran is cut out.
function busySpans(spans) {
  const starts = new Map();
  let [end, idle] = [0, 0];
  for (const span of spans.toSorted((a, b) => a.started - b.started)) {
    idle += Math.max(0, span.started - end);
    end = Math.max(end, span.started + span.seconds);
    starts.set(span, span.started - idle);
  }
  return { starts, length: end - idle };
}

function timeTicks(length) {
  const unit = length > 18000 ? 3600 : length > 300 ? 60 : 1;
  const power = unit * 10 ** Math.floor(Math.log10(length / unit / 6));
  const step = power * [1, 2, 5, 10].find((factor) => length / (power * factor) <= 6.01);
  return Array.from({ length: Math.floor(length / step) + 1 }, (_, index) => index * step);
}

function timelineChart(models) {
  const timed = models.flatMap((model) => model.spans).filter((span) => span.seconds > 0);
  const title = "Workers";
  if (!timed.length) return chart(title, "", noData("No model was timed."));
  const { starts, length } = busySpans(timed);
  const workers = [...new Set([...starts.keys()].map((span) => span.worker))];
  const lanes = new Map(workers.map((worker, lane) => [worker, lane]));
  const height = workers.length > MOST_LANES ? 2 * HEIGHT : HEIGHT;
  const [left, right, bottom] = [30, WIDTH - 22, height - 20];
  const lane = Math.min(44, bottom / workers.length);
  const top = bottom - lane * workers.length;
  const x = (seconds) => left + (seconds / length) * (right - left);
  const guides = timeTicks(length).flatMap((seconds) => [
    svg("line", { x1: x(seconds), x2: x(seconds), y1: 0, y2: bottom }),
    label(x(seconds), height - 4, "middle", duration(seconds)),
  ]);
  if (lane >= 11) {
    guides.push(
      ...workers.map((_, i) => label(left - 8, top + (i + 0.45) * lane + 4, "end", `${i + 1}`)),
    );
  }
  const block = (span) =>
    svg("rect", {
      class: markTone(span.model),
      x: x(starts.get(span)),
      y: top + lanes.get(span.worker) * lane,
      width: Math.max(0.4, x(span.seconds) - left - 1),
      height: lane * 0.85,
    });
  const blocks = timed.map((span) => [block(span), span.model]);
  const note = "one row a process, one block a stretch of work on a model";
  return chart(title, note, plot(height, ["time since the start", "worker"], guides, blocks));
}
