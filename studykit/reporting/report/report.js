"use strict";
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const form = document.getElementById("filters");

// Rows of evidence may come compressed, and are decompressed when their block opens.
function decompressBlock(block) {
  const rows = block.querySelector(":scope > [data-packed]");
  if (!rows) return;
  const bytes = Uint8Array.from(atob(rows.dataset.packed), (character) => character.charCodeAt(0));
  const openStream = () => new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return (rows.decompression ??= new Response(openStream()).text().then((html) => (rows.innerHTML = html)));
}
document.addEventListener("toggle", (event) => event.target.open && decompressBlock(event.target), true);

// Search and filters
const searchTextByItem = new Map(queryAll(".finding, .block, tr.op").map((item) => [item, (item.querySelector("summary") ?? item).textContent.toLowerCase()]));

function matchesFilters(item, { text, provider, op, harm }) {
  const { providers, ops, harm: itemSeverity } = item.dataset;
  return (
    text.toLowerCase().split(/\s+/).every((word) => searchTextByItem.get(item).includes(word)) &&
    (!provider || providers === undefined || providers.split("\n").includes(provider)) &&
    (!op || ops.split(", ").includes(op)) &&
    (!harm || itemSeverity === undefined || itemSeverity === harm)
  );
}

function applyFilters() {
  const filterValues = Object.fromEntries(new FormData(form));
  const hasFilter = Object.values(filterValues).some(Boolean);
  for (const item of searchTextByItem.keys()) item.hidden = !matchesFilters(item, filterValues);
  for (const group of queryAll(".fold")) {
    group.hidden = !group.querySelector(".finding:not([hidden])");
    group.open ||= hasFilter;
  }
  const formatVisibleCount = (selector, noun) => queryAll(selector).length && `${queryAll(`${selector}:not([hidden])`).length} of ${queryAll(selector).length} ${noun}`;
  const visibleCounts = [formatVisibleCount(".finding", "findings"), formatVisibleCount(".block", "tolerances")].filter(Boolean);
  const hasMatches = [...searchTextByItem.keys()].some((item) => !item.hidden);
  form.querySelector("output").value = !hasFilter ? "" : hasMatches ? `Showing ${visibleCounts.join(", ") || "the ops that match"}` : "Nothing matches.";
}

function setFilters(filterValues) {
  for (const name of ["text", "provider", "op", "harm"]) form.elements[name].value = filterValues[name] ?? "";
  applyFilters();
}
form.addEventListener("input", applyFilters);
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("reset", () => setTimeout(applyFilters));

// Following a link decompresses, unfilters and expands its target.
async function revealLinkTarget() {
  const id = decodeURIComponent(location.hash.slice(1));
  const block = document.getElementById(id.split("..")[0]);
  if (block) await decompressBlock(block);
  const target = document.getElementById(id);
  if (!target) return;
  if (target.closest("[hidden]")) setFilters({});
  for (let details = target.closest("details"); details; details = details.parentElement.closest("details")) details.open = true;
  target.scrollIntoView();
}
addEventListener("hashchange", revealLinkTarget);
revealLinkTarget();

// Markdown, with its syntax escaped in every name. An entity keeps @ from mentioning someone.
const escapeMarkdown = (text) =>
  text.trim().replace(/[\\`*[\]|$~#!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])/g, "\\$&").replace(/[&<>@]/g, (character) => `&#${character.charCodeAt(0)};`);

function formatMarkdown(item) {
  const formatValue = (dd) => (dd.querySelector("code") && !dd.textContent.includes("`") ? `\`${dd.textContent}\`` : escapeMarkdown(dd.textContent));
  const listItems = queryAll(":scope > dl > dt", item).map((dt) => `- ${escapeMarkdown(dt.textContent)}: ${formatValue(dt.nextElementSibling)}`);
  return [`**${escapeMarkdown(item.dataset.title)}**`, "", ...listItems, ""].join("\n");
}

async function copyAsMarkdown(button) {
  const text = formatMarkdown(button.closest(".item"));
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy as Markdown"), 1500);
  } catch {
    prompt("This page may not use the clipboard. Copy the text from here:", text);
  }
}

document.addEventListener("click", (event) => {
  const button = event.target.closest(".tools button"), link = event.target.closest("a[href^='#']");
  if (button) copyAsMarkdown(button);
  if (link?.dataset.provider) setFilters(link.dataset);
  if (link?.hash === location.hash) revealLinkTarget();
});

// Expand every uncompressed <details> element for printing, and restore it afterwards.
let closedDetails = [];
addEventListener("beforeprint", () => {
  closedDetails = queryAll("details:not([open])").filter((details) => !details.querySelector(":scope > [data-packed]"));
  for (const details of closedDetails) details.open = true;
});
addEventListener("afterprint", () => closedDetails.forEach((details) => (details.open = false)));
