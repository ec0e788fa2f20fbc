// The page's questions, each answered for the chosen target.

const FEW_STEPS = 8, FEW_MODELS = 4;
let target, step;

for (const each of report.targets) {
  for (const shape of each.shapes) Object.assign(shape, { id: `${shape.size} ${shape.form}`.trim(), uses: [] });
  each.byId = new Map(each.shapes.map((shape) => [shape.id, shape]));
  each.models = new Map();
  for (const step of each.steps) {
    each.models.get(step.model)?.push(step) ?? each.models.set(step.model, [step]);
    step.rows = step.rows.map(([place, name, count, skipped]) => {
      const shape = each.shapes[place], total_us = shape.us && count * shape.us;
      const use = { shape, step, name, count, skipped, total_us, share: total_us && total_us / step.total_us };
      shape.uses.push(use);
      return use;
    });
  }
  for (const shape of each.shapes) {
    const models = shape.uses.map((use) => use.step.model);
    shape.words = [names(shape), shape.id, shape.brief, shape.pipe, ...marks(shape), ...models].join(" ").toLowerCase();
  }
  each.peers = report.targets.filter((other) => other.group === each.group);
}

const kindTag = () => (target.simulated ? tag("simulated", "warn") : tag("measured", "good"));
const fill = (id, ...parts) => document.querySelector(`#${id} > div`).replaceChildren(...h("div", parts).childNodes);
const fewOf = (steps) => steps.filter((_, place) => place % Math.ceil(steps.length / FEW_STEPS) === 0 || place === steps.length - 1);

function againstBaseline(shapeOf) {
  const cell = (shape) => shape.baseline_us && [speed(shape.baseline_us, shape.us), h("small", shape.baseline)];
  return ["Against its baseline", "n.wide", (row) => cell(shapeOf(row)), (row) => shapeOf(row).baseline_us / shapeOf(row).us];
}

function goTo(id) {
  document.getElementById(id).scrollIntoView();
  document.getElementById(`${id}-title`).focus({ preventScroll: true });
}

function drawAlerts() {
  const alert = (mark, text) => {
    const count = target.shapes.filter((shape) => marks(shape).includes(mark)).length;
    const show = () => (remember({ filter: mark }), drawWhy(), goTo("why"));
    return count && h("p.alert", h("button.link", { onclick: show }, `${some(count, "shape")} ${mark}`), note(text));
  };
  document.getElementById("alerts").replaceChildren(h("div",
    h(`p.alert.${target.simulated ? "warn" : "good"}`, target.source),
    alert("slower", "ascmm check found them slower than stored. This page shows the stored times until the next run."),
    alert("stale", "The toolchain or the kernel has changed since they were timed. Tune again."),
  ));
}

function gainCard([model, steps]) {
  const compared = steps.filter((each) => each.baseline_us), ratios = compared.map((each) => each.baseline_us / each.tuned_us);
  const baselines = [...new Set(compared.map((each) => each.baseline))], [low, high] = [Math.min(...ratios), Math.max(...ratios)];
  const range = [...new Set([ratio(low), ratio(high)])].join(" to ");
  const tuned = steps.filter((each) => each.tuned_us);
  const look = (each) => (chooseStep(each), goTo("time"));
  return h("div.card",
    h("h3", model, kindTag()),
    h("p.headline", compared.length
      ? [h(`b.${tone(low) === "bad" ? "bad" : tone(high)}`, range), h("span.of", `the speed of ${baselines.join(", or of ")}`)]
      : tuned.length ? "No baseline was timed." : "Nothing is tuned yet."),
    table([
      ["M", "n", (each) => h("button", { onclick: () => look(each), title: "Where this step's time goes" }, number(each.m))],
      compared.length && ["Baseline", "n", (each) => [duration(each.baseline_us), baselines.length > 1 && h("small", each.baseline)]],
      ["Tuned", "n", (each) => duration(each.tuned_us)],
      compared.length && ["", "plot.wide", (each) => each.baseline_us && bar(...[each.baseline_us, each.tuned_us].map((us) => us / Math.max(each.baseline_us, each.tuned_us)))],
      compared.length && ["Speed", "n", (each) => speed(each.baseline_us, each.tuned_us)],
      ["Not covered, at least", "n", (each) => h(`span.${each.uncovered ? "bad" : "note"}`, percent(each.uncovered))],
    ], steps, fewOf(steps.length > FEW_STEPS && tuned.length ? tuned : steps)),
    steps[0].unread_rows && h("p.note.bad", `Not covered either: ${some(steps[0].unread_rows, "row")} of its file that could not be read as a shape.`),
  );
}

function drawGain(limit = FEW_MODELS) {
  const models = [...target.models].map(([model, steps]) => [model, steps.filter((each) => each.m)]).filter(([, steps]) => steps.length);
  const baselines = Object.entries(report.baselines).filter(([name]) => target.steps.some((each) => each.baseline.includes(name)));
  fill("gain",
    note("A row is one step: the matmuls of one forward pass over M tokens, without attention or the rest of the model. ",
      "A shape with no winner or no baseline is not covered, and is in neither time."),
    models.length ? h("div.cards", models.slice(0, limit).map(gainCard)) : h("p.card", "No matmul is listed."),
    models.length > limit && h("button.link", { onclick: () => drawGain(limit + 5 * FEW_MODELS) }, `Show more (${limit} of ${some(models.length, "model")})`),
    baselines.length && h("p.note.terms", baselines.map(([, meaning]) => `${meaning} `)),
  );
}

function chooseStep(chosen) {
  const focused = [...document.querySelectorAll("#time select")].indexOf(document.activeElement);
  step = chosen;
  remember({ model: step.model, m: String(step.m) });
  drawTime();
  drawCores();
  document.querySelectorAll("#time select")[focused]?.focus();
}

function drawTime() {
  if (!step) return fill("time", h("p.card", "No shape is listed."));
  const models = [...target.models.keys()], steps = target.models.get(step.model);
  const chooseModel = (place) => {
    const others = target.models.get(models[place]);
    chooseStep(others.find((each) => each.m === step.m) ?? others[0]);
  };
  const skipped = target.steps.flatMap((each) => each.rows.filter((use) => use.skipped));
  const [top] = step.rows;
  fill("time",
    h("div.card",
      h("div.controls",
        select("Model", models, models.indexOf(step.model), chooseModel),
        select("Step", steps.map(stepName), steps.indexOf(step), (place) => chooseStep(steps[place]))),
      top.share && h("p.headline", h("b", duration(step.total_us)), ` in all, ${percent(top.share)} of it in ${top.name || top.shape.size}`, kindTag()),
      table([
        ["Layer", "", (use) => [shapeCell(use.shape, use.name), use.skipped && h("small.bad", `Not tuned: ${use.skipped}`)], (use) => use.name],
        ["Count", "n.wide", (use) => number(use.count), (use) => use.count],
        ["Latency", "n.wide", (use) => duration(use.shape.us), (use) => use.shape.us],
        ["Count × latency", "n", (use) => use.shape.us && [duration(use.total_us), h("small.narrow", `${number(use.count)} × ${duration(use.shape.us)}`)], (use) => use.total_us],
        ["Share", "n", (use) => percent(use.share), (use) => use.share],
        ["", "plot.wide", (use) => use.share && bar(use.share / top.share)],
        againstBaseline((use) => use.shape),
        ["Roofline", "n.wide", (use) => percent(use.shape.roofline), (use) => use.shape.roofline],
      ], step.rows)),
    skipped.length && h("div.card.skipped", h("h3", `Not tuned: ${some(skipped.length, "shape")}, over all models`), table([
      ["Layer", "", (use) => [shapeCell(use.shape, use.name), h("small", use.step.model)]],
      ["Reason", "", (use) => use.skipped],
    ], skipped, skipped.slice(0, FEW_STEPS))),
    target.unread.length && h("div.card.unread", h("h3", "Rows that were not read"), note("Their time is in no figure on this page."),
      table([["Where", "", ([where]) => where], ["Reason", "", ([, reason]) => reason]], target.unread)),
  );
}

function drawWhy() {
  const counts = (shape) => [...new Set(shape.uses.map((use) => `${use.step.model}: ${number(use.count)} × ${use.name || "call"}`))];
  const shared = (shape) => (target.models.size > 1 || shape.uses.length > 1) && counts(shape).slice(0, FEW_MODELS).map((text) => h("small", text));
  const lead = ({ timings: [winner, next] }) => (next?.[0].endsWith("rival") ? next[2] / winner[2] - 1 : null);
  fill("why",
    note("Open a shape for its rivals, the knobs that differ, the pipe that bounds it, and what failed."),
    h("div.card", filtered("filter", [
      ["Shape", "", (shape) => [shapeCell(shape), shared(shape)], (shape) => names(shape) + shape.id],
      ["Winner", "", (shape) => [shape.brief, tags(shape)], (shape) => shape.brief],
      ["Latency", "n", (shape) => duration(shape.us), (shape) => shape.us],
      ["Next rival", "n.wide", (shape) => lead(shape) !== null && signed(lead(shape)), lead],
      againstBaseline((shape) => shape),
      ["Bound by", "wide", (shape) => shape.pipe, (shape) => shape.pipe],
    ], target.shapes)),
  );
}

function drawCores() {
  const shapes = target.shapes.filter(hasPeers);
  if (!shapes.length) {
    return fill("cores", h("p.card", `No shape was tuned on a second core count. To compare, tune with --cores ${target.cores},${Math.ceil(target.cores * 0.8)}.`));
  }
  // A step's time on a core count is known only if every one of its tuned shapes has a winner there.
  const stepTimeOn = (each, peer) => each.rows.reduce((sum, use) => sum + (use.total_us ? use.count * shapeTimeOn(use.shape, peer) : 0), 0);
  const steps = (target.models.get(step?.model) ?? []).filter((each) => target.peers.filter((peer) => stepTimeOn(each, peer)).length > 1);
  fill("cores",
    steps.length && h("div.card", h("h3", `Whole steps of ${step.model}`, kindTag()), table([["Step", "", stepName], ...coreColumns(stepTimeOn)], steps, fewOf(steps))),
    h("div.card", filtered("cores", [["Shape", "", (shape) => shapeCell(shape)], ...coreColumns(shapeTimeOn)], shapes)),
  );
}

function drawChanges() {
  const run = target.history;
  if (!run) return fill("changes", h("p.card", "This file holds no history."));
  const changes = run.changes.map((change) => ({ ...change, shape: target.shapes[change.shape] }));
  const kinds = [...new Set(changes.map((change) => change.kind))].map((kind) => `${number(changes.filter((change) => change.kind === kind).length)} ${kind}`);
  const growth = (change) => change.old_us && change.shape.us && change.shape.us / change.old_us - 1;
  const knobs = (change) => changedKnobs(report.configs[change.old], report.configs[change.new]);
  fill("changes",
    note(`The latest run began on ${run.began}${run.finished ? "" : " and has not finished"}.`),
    h("div.card",
      changes.length ? h("h3", `Winners: ${kinds.join(", ")}`, kindTag()) : run.first ? "There were no winners before it." : "No winner changed.",
      changes.length && table([
        ["Shape", "", (change) => shapeCell(change.shape)],
        ["Change", "", (change) => [h(`span.${change.kind === "dropped" ? "bad" : ""}`, change.kind), change.kind === "replaced" ? knobs(change) : h("small", change.shape.brief)]],
        ["Before", "n.wide", (change) => duration(change.old_us)],
        ["Now", "n.wide", (change) => duration(change.shape.us)],
        ["Latency", "n", (change) => change.old_us && change.shape.us && h(`b.${tone(1 / (1 + growth(change)))}`, signed(growth(change))), growth],
      ], changes)),
  );
}

function drawSearch() {
  const chart = ([title, text, svg, legend]) => h("div.card.chart",
    h("h3", title, kindTag()), note(text),
    h("div", { role: "img", ariaLabel: title, innerHTML: svg }), // ours: no user's text is in a chart
    legend.map(([colour, label]) => h("small", h("i", { style: `background:${colour}` }), label)));
  const failed = target.failures.reduce((sum, failure) => sum + failure.trials, 0);
  const charts = h("div.cards");
  fill("search",
    note(target.trials ? `${some(target.trials, "trial")}, of which ${number(failed)} failed. ` : "This file holds no trials. ",
      target.toolchains.map(([toolchain, count]) => toolchain && `${some(count, "winner")} timed with ${toolchain}. `)),
    failed && h("div.card", table([
      ["Failure", "", (failure) => [h("b.bad", failure.status), " ", failure.reason]],
      ["Last at", "", (failure) => shapeCell(target.shapes[failure.problem])],
      ["Trials", "n", (failure) => number(failure.trials)],
      ["Shapes", "n.wide", (failure) => number(failure.shapes)],
    ], target.failures)),
    target.charts.length && h("details", { ontoggle: () => charts.replaceChildren(...target.charts.map(chart)) },
      h("summary", `Charts: ${target.charts.map(([title]) => title).join(" · ")}`), charts),
  );
}

function draw() {
  const labels = report.targets.map((each) => each.label);
  target = report.targets[labels.indexOf(state.target)] ?? report.targets[0];
  const steps = target.models.get(state.model) ?? target.steps;
  step = steps.find((each) => String(each.m) === state.m) ?? steps[0];
  const choose = (place) => (remember({ target: labels[place] }), draw(), document.querySelector("#target select").focus());
  document.getElementById("target").replaceChildren(labels.length > 1 ? select("Target", labels, labels.indexOf(target.label), choose) : h("b", target.label));
  document.getElementById("kind").replaceChildren(kindTag());
  for (const drawPart of [drawAlerts, drawGain, drawTime, drawWhy, drawCores, drawChanges, drawSearch]) drawPart();
  if (target.byId.has(state.shape)) openShape(target.byId.get(state.shape));
  else dialog.close();
}

function restore() {
  state = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  draw();
}

for (const link of document.querySelectorAll("nav a")) link.onclick = (event) => (event.preventDefault(), goTo(link.hash.slice(1)));
onhashchange = restore;
restore();
