// One shape: how rows name it, and the dialog that says why its winner won.

const dialog = document.querySelector("dialog");
const names = (shape) => [...new Set(shape.uses.map((use) => use.name).filter(Boolean))].join(", ");
const stepName = (step) => (step.m ? `M = ${number(step.m)}` : "other kernels");
const marks = (shape) => [
  shape.tied && "tie", shape.stale && "stale", shape.slower_us && "slower", shape.note && "with a note",
  shape.withdrawn ? "withdrawn" : !shape.us && "not tuned",
].filter(Boolean);
const modelsOf = (shape) => [...new Set(shape.uses.map((use) => use.step.model))];
const servedText = ({ served, not_served }) => (served === "no" ? `no: ${not_served}` : served);
const servedCell = (each) => each.served && each.not_served !== "not a matmul"
  && h(`span.served.${each.served === "no" ? "" : "good"}`, { title: report.reasons[each.not_served] ?? "" }, servedText(each));
const tags = (shape) => marks(shape).map((mark) => tag(mark, mark === "tie" ? "" : "bad"));
const chips = (texts) => h("span.knobs", texts.map((text) => [h("code", text), " "]));
const spelt = (config) => Object.entries(config).map(([knob, value]) => (knob === "family" ? value : `${knob}=${value}`));

function shapeCell(shape, name = names(shape)) {
  return [h("button", { onclick: () => openShape(shape) }, name || shape.size), h("small", name ? shape.id : shape.form)];
}

const shapeWithModels = (shape) => [shapeCell(shape), h("small.models", modelsOf(shape).join("; "))];

function changedKnobs(old, now) {
  if (!old || !now) return chips(old || now ? spelt(old ?? now) : []);
  if (old.family !== now.family) return chips([`${old.family} → ${now.family}`, ...spelt(now).slice(1)]);
  return chips(Object.keys(now).filter((knob) => old[knob] !== now[knob]).map((knob) => `${knob} ${old[knob] ?? "unset"} → ${now[knob]}`));
}

// A column for each core count. The fastest is marked, and the others say how much longer they take.
function coreColumns(timeOn) {
  return target.peers.map((peer) => [`${peer.cores} cores`, "n", (row) => {
    const time_us = timeOn(row, peer), best_us = Math.min(...target.peers.map((each) => timeOn(row, each) || Infinity));
    if (!time_us) return "–";
    return time_us === best_us ? [h("b.good", duration(time_us)), h("small", "fastest")] : [duration(time_us), h("small", signed(time_us / best_us - 1))];
  }]);
}
const shapeTimeOn = (shape, peer) => peer.byId.get(shape.id)?.us;
const hasPeers = (shape) => target.peers.filter((peer) => shapeTimeOn(shape, peer)).length > 1;

function timingsTable(shape) {
  const rows = shape.timings.map(([role, config, us, spread_us, samples]) => ({ role, config: report.configs[config], us, spread_us, samples }));
  const [winner] = rows, longest_us = Math.max(...rows.map((row) => row.us));
  return table([
    ["Config, as it differs from the winner", "", (row) => [h("b", row.role), row === winner ? chips(spelt(row.config)) : row.config && changedKnobs(winner.config, row.config)]],
    ["", "plot.wide", (row) => bar(row.us / longest_us, Math.min(row.us, winner.us) / longest_us)],
    ["Time (µs)", "n", (row) => [number(row.us, 2), row.samples && h("small", row.samples > 1 && [`spread ${number(row.spread_us, 2)}`, h("br")], some(row.samples, "sample"))]],
    ["Margin", "n", (row) => row !== winner && signed(row.us / winner.us - 1)],
  ], rows);
}

function openShape(shape) {
  const part = (title, shown, content) => shown && [h("h3", title), content()];
  const pipes = Object.entries(shape.pipes).sort((a, b) => b[1] - a[1]);
  const reasons = new Set(shape.uses.map((use) => use.skipped).filter(Boolean));
  dialog.replaceChildren(h("div",
    h("form", { method: "dialog" }, h("button.link", "Close")),
    h("h2", { id: "shape-title" }, shape.id, kindTag(), tags(shape)),
    note([names(shape), target.label].filter(Boolean).join(" · ")),
    h("p.verdict", shape.summary || `Not tuned: ${[...reasons].join("; ") || "it has no winner"}.`),
    shape.served && h("p.service", h("b", `Served: ${shape.served}. `), shape.not_served && `Reason: ${report.reasons[shape.not_served] ?? shape.not_served}.`),
    shape.note && h("p.bad", `Note: ${shape.note}.`),
    shape.slower_us && h("p.bad", `ascmm check has since found it slower: ${duration(shape.slower_us)}.`),
    shape.us && timingsTable(shape),
    part(`Bound by ${shape.pipe}`, shape.pipe, () => [
      note(`That is its busiest pipe${report.pipes[shape.pipe] ? `, which ${report.pipes[shape.pipe]}` : ""}. `,
        shape.pipes[shape.pipe] < 0.5 && `${report.mostly_idle} `,
        shape.roofline && `The kernel reaches ${percent(shape.roofline)} of the roofline, the most that the chip allows.`),
      pipes.length && table([
        ["Pipe", "", ([pipe]) => [pipe, h("span.note", ` ${report.pipes[pipe] ?? ""}`)]],
        ["", "plot", ([, share]) => bar(share)],
        ["Busy", "n", ([, share]) => percent(share)],
      ], pipes),
    ]),
    part("What failed", shape.failures.length, () => table([
      ["Reason", "", ([status, , reason, config]) => [h("b.bad", status), " ", reason, chips(spelt(report.configs[config]))]],
      ["Configs", "n", ([, count]) => number(count)],
    ], shape.failures)),
    part("By core count", hasPeers(shape), () => table(coreColumns(shapeTimeOn), [shape])),
    part("Used by", shape.uses.length, () => table([
      ["Layer", "", (use) => [use.name, h("small", `${use.step.model}, ${stepName(use.step)}`), h("small", servedCell(use))]],
      ["Count", "n", (use) => number(use.count)],
      ["Of the step", "n", (use) => percent(use.share)],
    ], shape.uses)),
  ));
  if (state.shape !== shape.id) remember({ shape: shape.id }, true);
  dialog.showModal();
}

// An open dialog is an entry of the browser's history, so that Back closes it. One that a link opened is not.
dialog.onclose = () => {
  if (dialog.open || !state.shape) return;
  if (history.state?.isOurs) history.back();
  else remember({ shape: "" });
};
dialog.onclick = (event) => event.target === dialog && dialog.close(); // on the backdrop
