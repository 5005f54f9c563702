"use strict";
// Shows the paired differences of the two combinations that are chosen. The page holds every figure as text.
const byId = (id) => document.getElementById(id);
const { metrics, pairs } = JSON.parse(byId("differences").textContent);

function negated(text) {
  return text.startsWith("-") ? text.slice(1) : Number(text) ? `-${text}` : text;
}

function showPair() {
  const [chosen, baseline] = [byId("chosen").selectedIndex, byId("baseline").selectedIndex];
  const figures = pairs[Math.max(chosen, baseline)][Math.min(chosen, baseline)];
  byId("pair").replaceChildren();
  (figures || []).forEach(([rows, difference, ...interval], metric) => {
    if (!rows) return;
    if (chosen < baseline) [difference, interval] = [negated(difference), interval.map(negated).reverse()];
    const row = byId("pair").insertRow();
    [metrics[metric], difference, interval.join(" to ") || "n/a", rows].forEach((text, column) => {
      Object.assign(row.insertCell(), { textContent: text, className: column ? "number" : "name" });
    });
  });
  byId("same").hidden = chosen !== baseline;
  byId("not-held").hidden = chosen === baseline || Boolean(figures);
  byId("unpaired").hidden = !figures || byId("pair").rows.length > 0;
}

byId("picker").hidden = false;
byId("picker").addEventListener("change", showPair);
// A browser restores the choices of a page that is opened again only after its scripts have run.
window.addEventListener("pageshow", showPair);
showPair();
