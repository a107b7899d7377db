"""A whole benchmark: start the host, run the cases, and write what came out."""

import json
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .. import __version__
from ..commands.server import Host, Server, serve
from ..errors import NinodesError
from ..records.outcome import OURS, STOCK
from ..sampling.advice import check_speed
from ..store import cache_dir
from ..text import printable, table, write_atomically
from ..workflows.convert import convert
from ..workflows.files import is_api_format, read_workflow
from ..workflows.twins import WIDGETS, is_link
from .case import Case, CaseVariant
from .cases import CASES, H3, TRAINED, Setup, trained_node
from .forecasting import captions, forecasting, with_forecast
from .report import TARGET_COLUMNS, machine_text, render, target_rows
from .results import COLUMNS, FORMAT, MAGIC, Results, rows
from .runner import file_stem, machine_facts, output_count, run_case
from .summary import sentences
from .targets import judge
from .workflows import MODEL_FOLDERS, seeded_files

MIN_RUNS = 3
_TRAINED_SPEED = 4.0
_FOR_A_GPU = ("decode-2048", "attention", "wan-step", H3)
_NO_SWITCH = {"ROCM_NINODES_SWITCH": "off", "ROCM_NINODES_SWITCH_FORECAST": "off"}
"""With the user's own variables, stock's side might not be stock."""


@dataclass(frozen=True)
class Request:
    """What `rocm-ninodes bench` was asked for."""

    names: Sequence[str]
    """Built-in cases, or paths of workflows. Empty means all built-in cases that suit the device."""
    out: Path
    runs: int = MIN_RUNS
    size: str = "auto"
    """One of SIZES, or "auto": small on a CPU."""
    models: Path | None = None
    """A models folder besides the host's. Seeded files are written there."""
    checkpoint: str | None = None
    wan_model: str | None = None
    profile: bool = False
    forecast: float | None = None
    """A speed at which every case that samples is also forecast."""


def run_benchmark(host: Host, request: Request) -> Results:
    """Run, print the tables, and write results.json, report.html and the pictures to `request.out`."""
    if request.runs < MIN_RUNS:
        raise NinodesError(f"--runs is {request.runs}. A median needs at least {MIN_RUNS}.")
    if request.forecast is not None:
        check_speed(request.forecast)
    labels = case_labels([name for name in request.names if name not in CASES])
    own = {name: _user_case(Path(name), label, request.forecast) for name, label in labels.items()}
    models = request.models or cache_dir() / "seeded-v1"
    for folder in (request.out, *(models / kind for kind in MODEL_FOLDERS.values())):
        folder.mkdir(parents=True, exist_ok=True)

    checkpoint, extra = request.checkpoint, None
    if checkpoint and Path(checkpoint).is_absolute():
        checkpoint, extra = Path(checkpoint).name, Path(checkpoint).parent

    say = _progress()
    say("starting ComfyUI")
    host = replace(host, environment={**host.environment, **_NO_SWITCH})
    with serve(host, [models], checkpoints=extra, other_packs=bool(own)) as server:
        facts = machine_facts(server)
        cpu = facts["kind"] == "cpu"
        size = ("small" if cpu else "full") if request.size == "auto" else request.size
        setup = Setup(size, cpu, facts["stock_vae_dtype"], checkpoint, request.wan_model)
        has_h3 = bool(server.call("/object_info/EmptyMiniMaxH3LatentAV"))
        if H3 in request.names and not has_h3:
            raise NinodesError(f"This ComfyUI has no MiniMax H3, which the case {H3} needs. Update ComfyUI.")
        left_out = {TRAINED, *(_FOR_A_GPU if cpu else ()), *(() if has_h3 else (H3,))}
        names = request.names or [name for name in CASES if name not in left_out]
        names = [name for name in names if name != TRAINED or _has_trained_model(server)]
        cases = {
            labels.get(name, name): _with_inner_work(server, own[name]) if name in own else CASES[name](setup)
            for name in names
        }
        say("writing seeded models")
        built_in = (case for name, case in cases.items() if name in CASES)
        host.write_seeded(
            models, seeded_files([variant.workflow for case in built_in for variant in case.variants.values()])
        )
        for name in cases:
            if speed := _TRAINED_SPEED if name == TRAINED and not request.forecast else request.forecast:
                cases[name] = cases[name] if name == "forecast" else forecasting(server, cases[name], speed)

        results: Results = {"magic": MAGIC, "format": FORMAT, "version": __version__, "machine": facts}
        results.update(date=time.strftime("%Y-%m-%d"), runs=request.runs, cases={}, targets=[])
        given = {"--checkpoint": request.checkpoint, "--wan-model": request.wan_model, "full size": size == "full"}
        conditions = {facts["kind"], facts["arch"], *(name for name, value in given.items() if value)}
        pictures: dict[str, dict[str, bytes]] = {}
        _set_aside(request.out)
        for name, case in cases.items():
            traces = request.out / "traces" / file_stem(name) if request.profile else None
            report = _progress(f"{name}: ")
            results["cases"][name], pictures[name] = run_case(server, case, request.runs, report, traces)
            results["targets"] = judge(results["cases"], conditions)
            _write(request.out, results, pictures)  # after each case, so that an interruption loses only one
            heading = printable(f"{case.title}. Weights: {case.weights}.")
            print(f"\n{heading}\n{table(COLUMNS, rows(results['cases'][name]))}")
            for label, caption in captions(results["cases"][name]["variants"]).items():
                print(f"{label}: {caption}")

    if judged := target_rows(results):
        print(f"\n{table(TARGET_COLUMNS, judged)}")
    print(f"\nMeasured on {printable(machine_text(results))}.\n\nIn short:")
    for case in results["cases"].values():
        print(textwrap.fill(printable(" ".join(sentences(case))), 110, initial_indent="- ", subsequent_indent="  "))
    print(f"\nTo see the pictures, open {printable(str(request.out / 'report.html'))}")
    return results


def case_labels(paths: Sequence[str]) -> dict[str, str]:
    """By path, a workflow's file name, numbered where its results or pictures would replace another case's."""
    labels, taken = {}, {file_stem(name).casefold() for name in CASES}
    for path in dict.fromkeys(paths):
        label, number = Path(path).name, 1
        while file_stem(label).casefold() in taken:
            number += 1
            label = f"{Path(path).name} ({number})"
        taken.add(file_stem(label).casefold())
        labels[path] = label
    return labels


def _has_trained_model(server: Server) -> bool:
    try:
        server.run({"load": trained_node()})
    except NinodesError as error:
        print(printable(f"The trained model could not be downloaded or loaded, so its case is left out. {error}")[:400])
        return False
    return True


def _user_case(path: Path, label: str, speed: float | None) -> Case:
    if not path.is_file():
        raise NinodesError(f"{path} is neither a file nor one of the cases {', '.join(CASES)}.")
    workflow = read_workflow(path)
    if not is_api_format(workflow):
        raise NinodesError(f"{path.name} is in the UI format. Open it in ComfyUI and save it with Export (API).")
    stock, ours = convert(workflow, to_stock=True).workflow, convert(workflow).workflow
    measured = [key for key, node in stock.items() if node["class_type"] in WIDGETS]
    if speed and with_forecast(ours, speed) == ours:
        raise NinodesError(f"{path.name} has no KSampler, SamplerCustom or guider to forecast in.")
    if stock == ours and not speed:
        raise NinodesError(f"{path.name} has no node that this pack replaces, so there is nothing to compare.")
    variants = {STOCK: CaseVariant(stock), OURS: CaseVariant(ours)}
    return Case(f"Workflow {label}", "the workflow's own", variants, measured)


def _with_inner_work(server: Server, case: Case) -> Case:
    """A user's case that also measures each node that takes a VAE, and so may encode or decode inside."""
    workflow = case.variants[STOCK].workflow
    takers = [key for key, node in workflow.items() if is_link(node["inputs"].get("vae"))]
    giving = [key for key in takers if output_count(server, workflow[key]["class_type"])]
    return replace(case, measured=[key for key in workflow if key in case.measured or key in giving])


def _set_aside(out: Path) -> None:
    """An earlier run's results are not overwritten. Its report holds its pictures."""
    if earlier := [path for path in (out / "results.json", out / "report.html") if path.is_file()]:
        stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(earlier[0].stat().st_mtime))
        folder = Path(tempfile.mkdtemp(prefix=f"earlier-{stamp}-", dir=out))
        for path in earlier:
            path.rename(folder / path.name)


def _write(out: Path, results: Results, pictures: Mapping[str, Mapping[str, bytes]]) -> None:
    write_atomically(out / "results.json", (json.dumps(results, indent=1) + "\n").encode())
    write_atomically(out / "report.html", render(results, pictures).encode(errors="replace"))
    for name, shots in pictures.items():
        for label, png in shots.items():
            write_atomically(out / f"{file_stem(f'{name} {label}')}.png", png)


def _progress(prefix: str = "") -> Callable[[str], None]:
    return lambda message: print(
        f"[{time.strftime('%H:%M:%S')}] {printable(prefix + message)}", file=sys.stderr, flush=True
    )
