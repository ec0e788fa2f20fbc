// The page's questions, each answered for the chosen target.

const FEW_STEPS = 8, FEW_MODELS = 4;
let target, step;

for (const each of report.targets) {
  for (const shape of each.shapes) Object.assign(shape, { id: `${shape.size} ${shape.form}`.trim(), uses: [] });
  each.byId = new Map(each.shapes.map((shape) => [shape.id, shape]));
  each.profiles = new Map(each.profiles);
  each.models = new Map();
  for (const step of each.steps) {
    each.models.get(step.model)?.push(step) ?? each.models.set(step.model, [step]);
    step.rows = step.rows.map(([place, name, count, skipped, total_us, served, not_served, profiled]) => {
      const shape = each.shapes[place], share = total_us && total_us / step.total_us;
      const use = { shape, step, name, count, skipped, total_us, share, served, not_served, profiled };
      shape.uses.push(use);
      return use;
    });
  }
  for (const shape of each.shapes) {
    const knobs = shape.us ? spelt(report.configs[shape.timings[0][1]]) : [], served = shape.uses.map(servedText);
    const words = [names(shape), shape.id, shape.brief, shape.pipe, ...knobs, ...marks(shape), ...served, ...modelsOf(shape)];
    shape.words = words.join(" ").replaceAll(",", "").toLowerCase();
  }
  each.peers = report.targets.filter((other) => other.group === each.group);
}

const kindTag = () => (target.simulated ? tag("simulated", "warn") : tag("measured", "good"));
const fill = (id, ...parts) => document.querySelector(`#${id} > div`).replaceChildren(...h("div", parts).childNodes);
const fewOf = (steps) => steps.filter((_, place) => place % Math.ceil(steps.length / FEW_STEPS) === 0 || place === steps.length - 1);

function againstBaseline(shapeOf) {
  const plainSpeed = (before_us, now_us) => ratio(before_us / now_us); // colour is for a gain that a server gets
  const cell = (shape) => shape.baseline_us && [(shape.served === "no" ? plainSpeed : speed)(shape.baseline_us, shape.us), h("small", shape.baseline)];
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
    h(`p.alert.${target.simulated || !target.steps.some((each) => each.saved_us) ? "warn" : ""}`, h("b", target.verdict), ` ${target.source}`),
    alert("withdrawn", "Their winners failed after they were chosen, and were taken back. Tune again."),
    alert("with a note", "Their check left something out, or the vendor's op failed. Open one to read it."),
    alert("slower", "ascmm check found them slower than stored. This page shows the stored times until the next run."),
    alert("stale", "The toolchain or the kernel has changed since they were timed. Tune again."),
  ));
}

function gainCard([model, steps]) {
  const timed = steps.filter((each) => each.speed_up), ratios = timed.map((each) => each.speed_up), tuned = steps.filter((each) => each.tuned_us);
  const range = [...new Set([Math.min(...ratios), Math.max(...ratios)].map(ratio))].join(" to ");
  const bound = (each, word) => each.untimed_us > 0 && h("span.note", `${word} `);
  const look = (each) => (chooseStep(each), goTo("time"));
  return h("div.card",
    h("h3", model, kindTag()),
    h("p.headline", steps.some((each) => each.saved_us)
      ? [timed.some((each) => each.untimed_us) && "at most ", h(`b.${tone(Math.max(...ratios))}`, range), h("span.of", "the speed of the vendor's op, on the matmuls of a step")]
      : [h("b", "No gain"), h("span.of", tuned.length ? "A server would run none of its tuned layers on our kernels." : "Nothing is tuned yet.")]),
    table([
      ["M", "n", (each) => h("button", { onclick: () => look(each), title: "Where this step's time goes" }, number(each.m))],
      [timed.length ? "Without ascmm" : "Our kernels", "n", (each) => [bound(each, "≥"), duration((each.baseline_us ?? each.tuned_us) + each.untimed_us)]],
      timed.length && ["Saved", "n", (each) => duration(each.saved_us) || "–"],
      timed.length && ["Speed", "n", (each) => each.speed_up && [each.saved_us && bound(each, "≤"), speed(each.speed_up, 1)]],
      ["Not served", "n", (each) => percent(each.uncovered)],
    ], steps, { first: fewOf(steps.length > FEW_STEPS && tuned.length ? tuned : steps) }),
    steps[0].unread_rows && h("p.note.bad", `Not served either: ${some(steps[0].unread_rows, "row")} of its file that could not be read as a shape.`),
  );
}

function profileCard([model, steps]) {
  const [answer, ...grounds] = target.profiles.get(model), uses = steps.flatMap((each) => each.rows).filter((use) => use.profiled);
  const saved = ({ profiled: [, , low_us, high_us] }) => (high_us ? [duration(low_us) || "0", " ", h("span.to", `to ${duration(high_us)}`)] : "–");
  return h("div.card.profile",
    h("h3", model, kindTag()), h("p.answer", answer), note(grounds.join(" ")),
    table([
      ["Layer", "", (use) => [shapeCell(use.shape, use.name), h("small.narrow", `roofline ${duration(use.profiled[1])}`), use.not_served !== "estimate" && servedCell(use)]],
      ["Calls", "n.wide", (use) => number(use.count), (use) => use.count],
      ["Profiled", "n", (use) => [duration(use.profiled[0]), h("small.narrow", `ours ${duration(use.shape.us) || "–"}`)], (use) => use.profiled[0]],
      ["Roofline", "n.wide", (use) => duration(use.profiled[1]), (use) => use.profiled[1]],
      [target.simulated ? "Ours, simulated" : "Ours", "n.wide", (use) => duration(use.shape.us), (use) => use.shape.us],
      ["Saved in all", "n", saved, (use) => use.profiled[3]],
    ], uses.sort((a, b) => b.count * b.profiled[0] - a.count * a.profiled[0]), { name: "profile" }),
  );
}

function drawGain(limit = FEW_MODELS) {
  const models = [...target.models].map(([model, steps]) => [model, steps.filter((each) => each.m)]).filter(([, steps]) => steps.length);
  const cards = models.slice(0, limit).map((each) => (target.profiles.has(each[0]) ? profileCard : gainCard)(each));
  const showMore = () => (drawGain(limit + 5 * FEW_MODELS), focusOn(document.querySelectorAll("#gain .card")[limit]));
  fill("gain",
    note("A step is the matmuls of one forward pass over M tokens, without attention or the rest of the model. ",
      "Only the layers that a server with default settings would run on our kernels gain anything. ",
      target.simulated && !target.profiles.size && "For an estimate against the vendor's op, tune a profile of your server."),
    models.length ? h("div.cards", cards) : h("p.card", "No matmul is listed."),
    models.length > limit && h("button.link", { onclick: showMore }, `Show more (${limit} of ${some(models.length, "model")})`),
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
  const [top] = step.rows, reasons = new Set(step.m ? step.rows.map((use) => use.not_served).filter(Boolean) : []);
  const atLeast = (use) => !use.shape.us && use.total_us && h("span.note", "≥ ");
  fill("time",
    h("div.card",
      h("div.controls",
        select("Model", models, models.indexOf(step.model), chooseModel),
        select("Step", steps.map(stepName), steps.indexOf(step), (place) => chooseStep(steps[place]))),
      top.share && h("p.headline", step.partial && "at least ", h("b", duration(step.total_us)),
        ` in all, ${percent(top.share)} of it in ${top.name || top.shape.size}`, kindTag()),
      note("These are the winners' times, served or not. ", step.partial && "A layer with no winner counts at its roofline, the least time that the chip allows."),
      table([
        ["Layer", "", (use) => [shapeCell(use.shape, use.name), step.m && h("small.narrow", "Served: ", servedCell(use)), use.skipped && h("small.bad", `Not tuned: ${use.skipped}`)], (use) => use.name],
        step.m && ["Served", "wide", servedCell, servedText],
        ["Count", "n.wide", (use) => number(use.count), (use) => use.count],
        ["Latency", "n.wide", (use) => duration(use.shape.us), (use) => use.shape.us],
        ["Count × latency", "n", (use) => [atLeast(use), duration(use.total_us), use.shape.us && h("small.narrow", `${number(use.count)} × ${duration(use.shape.us)}`)], (use) => use.total_us],
        ["Share", "n", (use) => percent(use.share), (use) => use.share],
        ["", "plot.wide", (use) => use.share && bar(use.share / top.share)],
        againstBaseline((use) => use.shape),
        ["Roofline", "n.wide", (use) => percent(use.shape.roofline), (use) => use.shape.roofline],
      ], step.rows, { name: "time" }),
      h("p.note.terms", [...reasons].map((reason) => [h("b", reason), `: ${report.reasons[reason] ?? "see the log of the server"}. `]))),
    skipped.length && h("div.card.skipped", h("h3", `Not tuned: ${some(skipped.length, "shape")}, over all models`), table([
      ["Layer", "", (use) => [shapeCell(use.shape, use.name), h("small", use.step.model)]],
      ["Reason", "", (use) => use.skipped],
    ], skipped, { first: skipped.slice(0, FEW_STEPS) })),
    target.unread.length && h("div.card.unread", h("h3", "Rows that were not read"), note("Their time is in no figure on this page."),
      table([["Where", "", ([where]) => where], ["Reason", "", ([, reason]) => reason]], target.unread)),
  );
}

function drawWhy() {
  const counts = (shape) => [...new Set(shape.uses.map((use) => `${use.step.model}: ${number(use.count)} × ${use.name || "call"}`))];
  const shared = (shape) => (target.models.size > 1 || shape.uses.length > 1) && counts(shape).slice(0, FEW_MODELS).map((text) => h("small", text));
  const lead = ({ timings: [winner, next] }) => (next?.[0].endsWith("rival") ? next[2] / winner[2] - 1 : null);
  const baselines = Object.entries(report.baselines).filter(([name]) => target.shapes.some((shape) => shape.baseline_us && shape.baseline === name));
  fill("why",
    note("Open a shape for its rivals, the knobs that differ, the pipe that bounds it, and what failed."),
    h("div.card", filtered("filter", [
      ["Shape", "", (shape) => [shapeCell(shape), shared(shape)], (shape) => names(shape) + shape.id],
      ["Winner", "", (shape) => [shape.brief, tags(shape)], (shape) => shape.brief],
      ["Latency", "n", (shape) => duration(shape.us), (shape) => shape.us],
      ["Served", "wide", servedCell, (shape) => shape.served && servedText(shape)],
      ["Next rival", "n.wide", (shape) => lead(shape) !== null && signed(lead(shape)), lead],
      againstBaseline((shape) => shape),
      ["Bound by", "wide", (shape) => shape.pipe, (shape) => shape.pipe],
    ], target.shapes)),
    baselines.length && h("p.note.terms", baselines.map(([, meaning]) => `${meaning} `)),
  );
}

function drawCores() {
  const shapes = target.shapes.filter(hasPeers);
  if (!shapes.length) {
    return fill("cores", h("p.card", `No shape was tuned on a second core count. To compare, tune with --cores ${target.cores},${Math.ceil(target.cores * 0.8)}.`));
  }
  // A step's time on a core count is known only if every one of its tuned shapes has a winner there.
  const stepTimeOn = (each, peer) => each.rows.reduce((sum, use) => sum + (use.shape.us && use.count ? use.count * shapeTimeOn(use.shape, peer) : 0), 0);
  const steps = (target.models.get(step?.model) ?? []).filter((each) => target.peers.filter((peer) => stepTimeOn(each, peer)).length > 1);
  fill("cores",
    steps.length && h("div.card", h("h3", `Whole steps of ${step.model}`, kindTag()), table([["Step", "", stepName], ...coreColumns(stepTimeOn)], steps, { first: fewOf(steps) })),
    h("div.card", filtered("cores", [["Shape", "", shapeWithModels], ...coreColumns(shapeTimeOn)], shapes)),
  );
}

function drawChanges() {
  const names = target.periods.map((each) => each.name), period = target.periods[names.indexOf(state.period)] ?? target.periods[0];
  if (!period) return fill("changes", note(target.run), h("p.card", "This file holds no change of a winner."));
  const choose = (place) => (remember({ period: names[place] }), drawChanges(), document.querySelector("#changes select").focus());
  const changes = period.changes.map((change) => ({ ...change, shape: target.shapes[change.shape], old_us: change.old?.[1], new_us: change.new?.[1] }));
  const kinds = [...new Set(changes.map((change) => change.kind))].map((kind) => `${number(changes.filter((change) => change.kind === kind).length)} ${kind}`);
  const knobs = (change) => changedKnobs(report.configs[change.old[0]], report.configs[change.new[0]]);
  const times = (change) => [change.old_us && h("small.narrow", `was ${duration(change.old_us)}`), change.new_us && h("small.narrow", `now ${duration(change.new_us)}`)];
  fill("changes",
    note("A night runs from noon to noon. Nights in which no winner changed are left out. ", target.run),
    h("div.card",
      h("div.controls", select("Period", names, names.indexOf(period.name), choose)),
      h("h3", `Winners: ${kinds.join(", ") || "as before"}`, kindTag()),
      changes.length && table([
        ["Shape", "", (change) => shapeWithModels(change.shape)],
        ["Change", "", (change) => [h(`span.${change.new ? "" : "bad"}`, change.kind), change.kind === "replaced" ? knobs(change) : h("small", change.brief)]],
        ["Before", "n.wide", (change) => duration(change.old_us)],
        ["After", "n.wide", (change) => duration(change.new_us)],
        ["Latency", "n", (change) => [change.old && change.new && h(`b.${tone(1 / (1 + change.growth))}`, signed(change.growth)), times(change)], (change) => change.old && change.new && change.growth],
      ], changes, { name: "changes" })),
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
  document.getElementById("kind").replaceChildren(...kindTag());
  for (const drawPart of [drawAlerts, drawGain, drawTime, drawWhy, drawCores, drawChanges, drawSearch]) drawPart();
}

// If only the open shape differs, the page behind it stays as it is, with its focus and its rows.
function restore() {
  const view = () => JSON.stringify({ ...state, shape: undefined }), before = target && view();
  state = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (view() !== before) draw();
  if (target.byId.has(state.shape)) openShape(target.byId.get(state.shape));
  else dialog.close();
}

for (const link of document.querySelectorAll("nav a")) link.onclick = (event) => (event.preventDefault(), goTo(link.hash.slice(1)));
onpopstate = restore;
restore();
