"""The page's style sheet."""

STYLE = """
:root {
  color-scheme: light dark;
  --paper: #fbfaf7; --card: #fff; --ink: #1d2127; --faint: #626974; --edge: #e4e2dc; --note: #fff4d9;
}
@media (prefers-color-scheme: dark) {
  :root { --paper: #15181c; --card: #1d2127; --ink: #e8e8e6; --faint: #a0a7b2; --edge: #333943; --note: #3a3118; }
}
.c0 { --c: #2a78c8; } .c1 { --c: #e0691c; } .c2 { --c: #16a075; } .c3 { --c: #c85a9f; }
.c4 { --c: #c9a000; } .c5 { --c: #47b2dd; } .c6 { --c: #8763d0; } .c7 { --c: #858b94; }

* { box-sizing: border-box; }
body {
  max-width: 1240px; margin: 0 auto; padding: 24px clamp(12px, 3vw, 32px) 64px; overflow-wrap: anywhere;
  font: 15px/1.45 system-ui, sans-serif; font-variant-numeric: tabular-nums;
  background: var(--paper); color: var(--ink);
}
h1 { margin: 0 0 16px; font-size: 28px; line-height: 1.2; }
h2 { margin: 28px 0 10px; font-size: 19px; }
h3 { margin: 22px 0 0; font-size: 16px; }
p { margin: 6px 0; }
figure { margin: 0; min-width: 0; }
small { display: block; font-size: 12px; font-weight: 400; color: var(--faint); }
code { display: inline-block; margin: 0 8px; font-size: 12.5px; }
summary { margin-bottom: 8px; cursor: pointer; }
.faint, .empty { color: var(--faint); font-size: 13.5px; }
.empty { font-style: italic; }
.notes { margin: 0 0 16px; padding: 10px 16px 10px 32px; border-radius: 8px; background: var(--note); }
.scrolls, .scores, .columns > figure, .cards > li {
  border: 1px solid var(--edge); border-radius: 8px; background: var(--card);
}

.scores > div { display: grid; grid-template-columns: repeat(auto-fit, minmax(140px, 1fr)); gap: 8px; padding: 12px; }
.scores > div + div { border-top: 1px solid var(--edge); }
.scores > div > div { font-size: 19px; }
.scores b { align-self: center; }

.scrolls { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; overflow-wrap: normal; }
th, td { padding: 7px 14px; text-align: right; vertical-align: top; }
td { white-space: nowrap; }
th:first-child { min-width: 9em; text-align: left; overflow-wrap: anywhere; }
thead th { font-size: 13px; font-weight: 500; color: var(--faint); vertical-align: bottom; }
tbody tr { border-top: 1px solid var(--edge); }
tbody th { font-weight: 600; }

.columns { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 330px), 1fr)); gap: 12px; }
.columns > figure { padding: 10px 12px; }
.columns figcaption { margin-bottom: 4px; font-weight: 600; }
.keys { display: flex; flex-wrap: wrap; justify-content: center; gap: 0 16px; margin: 2px 0 0; font-size: 13px; }
.key::before {
  content: ""; display: inline-block; width: 16px; margin-right: 6px; vertical-align: middle;
  border-top: 3px solid var(--c);
}
.key.dashed::before { border-top-style: dotted; }
svg { display: block; width: 100%; max-width: 520px; margin: auto; overflow: visible; }
svg text { font-size: 11.5px; fill: var(--faint); }
svg path { fill: none; }
svg circle { fill: var(--c); }
svg .grid { stroke: var(--edge); }
svg .rule { stroke: var(--ink); stroke-dasharray: 4 3; }
svg .line { stroke: var(--c); stroke-width: 1.6; stroke-linejoin: round; }
svg .dashed .line { stroke-dasharray: 4 3; }
svg .dashed .area { display: none; }
svg .area { fill: var(--c); opacity: .2; }

.bars { display: grid; grid-template-columns: fit-content(45%) 1fr auto auto; gap: 3px 10px; font-size: 13px; }
.bars span:nth-child(4n + 3), .bars span:nth-child(4n) { text-align: right; white-space: nowrap; }
.bars i { display: inline-block; min-width: 1px; height: 10px; border-radius: 2px; background: var(--c); }

.cards {
  display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, var(--least)), 1fr)); gap: 12px;
  margin: 10px 0; padding: 0; list-style: none;
}
.pairs { --least: 260px; } .triples { --least: 350px; }
.cards > li { display: grid; grid-auto-flow: column; grid-auto-columns: minmax(0, 1fr); gap: 0 10px; padding: 10px; }
.cards figure { display: grid; grid-row: span 3; grid-template-rows: subgrid; font-size: 13px; line-height: 1.3; }
.cards img { display: block; width: 100%; max-width: 128px; margin: 4px 0; }
.role { font-size: 12px; color: var(--faint); } .role b { color: var(--ink); }
.row { white-space: nowrap; }
.patch { image-rendering: pixelated; border-radius: 3px; }
.disc { clip-path: circle(49%); }
.confuser { font-style: italic; font-weight: 400; }
@media print { figure, li, tr { break-inside: avoid; } }
"""
