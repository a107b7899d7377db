"""A benchmark's results as one HTML page that needs no other file and runs no script."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from statistics import median
from typing import Any

from ..log import size_text
from ..records.outcome import OURS, STOCK
from .forecasting import FORECAST, captions
from .results import COLUMNS, Results, faults, rows
from .summary import sentences
from .targets import UNMEASURED

TARGET_COLUMNS = ("target", "limit", "measured", "status", "note")
_GLOSSARY = (
    "<p><b>Stock</b> is ComfyUI's own nodes, and <b>ours</b> the ROCm nodes. The <b>route</b> says whose code did a "
    "node's work. The <b>median</b> is the middle time of the runs, and the <b>spread</b> how far they lay apart. "
    "The <b>difference</b> is the largest from stock's result, where 1 is black against white.</p>"
)
_STYLE = """
:root { color-scheme: light dark; --stock: #8a8f98; --ours: #d9480f; --line: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin: 2.2rem 0 .2rem; overflow-wrap: anywhere }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; margin: .8rem 0 }
th, td { text-align: left; padding: .25rem .6rem .25rem 0; border-bottom: 1px solid var(--line) }
.charts, .pictures { display: flex; flex-wrap: wrap; gap: 1rem 2rem }
figure { margin: 0 } .charts figure { flex: 1 1 22rem } figcaption { font-weight: 600 }
.bar { display: grid; grid-template-columns: 9rem 1fr 5.5rem; gap: .5rem; align-items: center }
.bar i { display: block; height: .9rem; min-width: 1px; background: var(--stock) }
.bar.ours i { background: var(--ours) } .bar b { font-weight: 400; text-align: right }
img { width: 14rem; display: block } .met { color: #2b8a3e } .missed { color: #e03131; font-weight: 600 }
"""


def machine_text(results: Results) -> str:
    """Where and how the figures were measured."""
    facts = results["machine"]
    threads = f", {facts['threads']} threads" if facts["kind"] == "cpu" else ""
    return (
        f"{facts['device']} ({facts['arch']}{threads}), torch {facts['torch']}, ComfyUI {facts['comfyui']}, "
        f"{facts['profile']} policy, stock VAE in {facts['stock_vae_dtype']}; medians of {results['runs']} runs"
    )


def target_rows(results: Results) -> list[list[str]]:
    """The targets that these cases bear on, under TARGET_COLUMNS."""
    return [
        [row["text"], row["limit"], "" if row["figure"] is None else f"{row['figure']:.3g}", row["status"], row["note"]]
        for row in results["targets"]
        if row["status"] != UNMEASURED
    ]


def render(results: Results, pictures: Mapping[str, Mapping[str, bytes]]) -> str:
    """`pictures` holds PNGs by case and variant."""
    parts = ["<h1>ROCm Ninodes against stock</h1>"]
    parts += [f"<p>{escape(' '.join(sentences(case)))}</p>" for case in results["cases"].values()]
    parts.append(f"<p>Measured on {escape(machine_text(results))}.</p>")
    parts.append(_GLOSSARY)
    if results["machine"]["arch"] != "gfx1151":
        parts.append("<p><strong>These figures were not measured on gfx1151.</strong></p>")
    for name, case in results["cases"].items():
        parts.append(f"<h2>{escape(case['title'])}</h2><p>Weights: {escape(case['weights'])}.</p>")
        if "seeded" in case["weights"]:
            parts.append("<p>Seeded weights show speed and exactness, not picture quality.</p>")
        parts += ["" if faults(case) else _charts(case["variants"]), _table(COLUMNS, rows(case))]
        parts.append(_pictures(pictures.get(name, {}), captions(case["variants"])))
    if targets := target_rows(results):
        parts += ["<h2>Targets</h2>", _table(TARGET_COLUMNS, targets)]
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}"><title>ROCm Ninodes benchmark</title>'
        f"<style>{_STYLE}</style><body>{''.join(parts)}</body></html>\n"
    )


def _charts(variants: Mapping[str, Any]) -> str:
    def chart(caption: str, values: Mapping[str, float], texts: Iterable[str]) -> str:
        longest = max(*values.values(), 1e-9)
        bars = (
            f'<div class="bar {OURS if label.startswith((OURS, FORECAST)) else STOCK}"><span>{escape(label)}</span>'
            f'<span><i style="width:{100 * value / longest:.1f}%"></i></span><b>{text}</b></div>'
            for (label, value), text in zip(values.items(), texts, strict=True)
        )
        return f"<figure><figcaption>{caption}</figcaption>{''.join(bars)}</figure>"

    nodes = {label: variant["nodes"].values() for label, variant in variants.items()}
    seconds = {label: sum(median(part["seconds"]) for part in parts) for label, parts in nodes.items()}
    memory = {label: max(median(part["peak_bytes"]) for part in parts) for label, parts in nodes.items()}
    time_chart = chart("Time in the measured nodes alone", seconds, (f"{value:.2f} s" for value in seconds.values()))
    return (
        f'<div class="charts">{time_chart}{chart("Peak extra memory", memory, map(size_text, memory.values()))}</div>'
    )


def _table(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    def cell(text: str) -> str:
        return f'<td class="{text}">{text}</td>' if text in ("met", "missed") else f"<td>{escape(text)}</td>"

    lines = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in body)
    return f'<div class="scroll"><table><tr>{"".join(f"<th>{name}</th>" for name in header)}</tr>{lines}</table></div>'


def _pictures(pictures: Mapping[str, bytes], notes: Mapping[str, str]) -> str:
    figures = (
        f'<figure><img alt="{escape(label)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        f"<figcaption>{escape(label)}</figcaption>{notes.get(label, '')}</figure>"
        for label, png in pictures.items()
        if "unfolding" not in label
    )
    return f'<div class="pictures">{"".join(figures)}</div>'
