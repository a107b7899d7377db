"""Running a captured node again, whole, in a real ComfyUI, and comparing the new capture with the old."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..accuracy import error_of, result_bound
from ..capture.reader import load_capture
from ..capture.replay import Settings, Verdict, coherent
from ..capture.sources import OUR_NODES, RUNNABLE
from ..capture.values import TAG
from ..errors import CaptureError
from ..policy import MIXED, dtype_name
from ..workflows.building import node, probe_node
from ..workflows.twins import PASS_THROUGH, is_link
from .server import Host, Server, Workflow, serve

_TARGET, _FIXED = "captured node", "captured"


@dataclass(frozen=True)
class Rerunner:
    """A server that captures into `folder`."""

    server: Server
    folder: Path

    def __call__(self, path: Path, settings: Settings) -> Verdict | str:
        """The verdict, or the reason why this node cannot run again."""
        old = load_capture(path)
        with coherent():
            workflow = _workflow(old, path, settings)
            if isinstance(workflow, str):
                return workflow
            for stale in self.folder.glob("*.pkl"):
                stale.unlink()
            races = (decision["arguments"] for decision in old["decisions"] if decision["name"] == "race")
            self.server.run({"races": probe_node("Races", times={race["key"]: race["times"] for race in races})})
            self.server.call("/free", {"free_memory": True})
            events = self.server.wait(self.server.submit(workflow))["events"]
            news = [new for new in map(load_capture, sorted(self.folder.glob("*.pkl"))) if new["node"] == old["node"]]
            if not news:
                failure = events.get("execution_error", {}).get("exception_message", "it did not run")
                raise CaptureError(f"ComfyUI could not reach the node: {failure}")
            return Verdict(old["node"], "the whole node, in ComfyUI", *_compare(news[-1], old))


@contextmanager
def rerunner(host: Host, models: Sequence[Path]) -> Iterator[Rerunner]:
    """Start the host for the length of a block."""
    with tempfile.TemporaryDirectory(prefix="rocm-ninodes-") as folder:
        capturing = {"ROCM_NINODES_DEBUG": "1", "ROCM_NINODES_CAPTURE_DIR": folder, "ROCM_NINODES_CAPTURE_GB": "1000"}
        with serve(replace(host, environment={**host.environment, **capturing}), models) as server:
            yield Rerunner(server, Path(folder))


def _workflow(capture: dict[str, Any], path: Path, settings: Settings) -> Workflow | str:
    kind, _, method = capture["node"].partition(".")
    if kind not in OUR_NODES or method not in ("", "decode", "encode"):
        return "it ran inside a node that is not ours"
    if kind in PASS_THROUGH and not method:
        return "this node only hands on a model or a VAE"
    sources, given = capture["sources"], dict(capture["inputs"])
    if foreign := sorted({node["class_type"] for node in sources["nodes"].values()} - RUNNABLE):
        return f"its model comes through {foreign[0]}, which a capture may not run"
    workflow: Workflow = {
        key: node(source["class_type"], **source["inputs"]) for key, source in sources["nodes"].items()
    }

    if method:  # a tuned VAE's method, called by any node: a stock node calls it again
        given = {"vae": given["vae"], **{name: given[name] for name in ("latent", "pixels") if name in given}}
        kind = "VAEDecode" if method == "decode" else "VAEEncode"
    elif "upscale_model" in given:
        given["precision"] = {MIXED: MIXED, "fp32": "auto"}.get(settings.precision, given["precision"])
    elif settings.precision != "auto" and "precision" in given and (settings.precision != MIXED or "vae" in given):
        given["precision"] = settings.precision
    if settings.tile_size is not None and "tile_size" in given:
        given["tile_size"] = settings.tile_size

    inputs: dict[str, Any] = {}
    if sources.get("guider") in ("BasicGuider", "CFGGuider"):
        guider, basic = given.pop("guider"), sources["guider"] == "BasicGuider"
        parts = {"conditioning": "positive"} if basic else {"positive": "positive", "negative": "negative"}
        if any(isinstance(leaf, dict) for part in parts.values() for leaf in _leaves(guider[part])):
            return "its prompts hold an object, such as a ControlNet, which a capture only describes"
        for part in parts.values():
            workflow[f"{_FIXED} {part}"] = probe_node("Captured", path=str(path.resolve()), name="guider", part=part)
        links = {name: [f"{_FIXED} {part}", 0] for name, part in parts.items()} | {"model": sources["links"]["model"]}
        workflow[f"{_FIXED} guider"] = node(sources["guider"], **links, **{} if basic else {"cfg": guider["cfg"]})
        inputs["guider"] = [f"{_FIXED} guider", 0]
    for name, value in given.items():
        if name in sources["links"] and is_link(sources["links"][name]):
            inputs[name] = sources["links"][name]
        elif isinstance(value, str | int | float):
            inputs[name] = value
        elif missing := next((part for part in _leaves(value) if isinstance(part, dict)), None):
            return f"its input {name} holds a {missing.get('type', 'nested tensor')}, which a capture only describes"
        else:
            workflow[f"{_FIXED} {name}"] = probe_node("Captured", path=str(path.resolve()), name=name)
            inputs["samples" if name == "latent" else name] = [f"{_FIXED} {name}", int(name == "latent")]
    return {**workflow, _TARGET: node(kind, **inputs), "end": probe_node("Facts", after=[_TARGET, 0])}


def _leaves(value: Any) -> Iterator[Any]:
    """A value's tensors, and the dicts that stand for what is not in the capture."""
    if isinstance(value, Tensor) or (isinstance(value, dict) and TAG in value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)


def _compare(new: dict[str, Any], old: dict[str, Any]) -> tuple[float | None, str | None]:
    failures = [(capture["error"] or {}).get("type", "a result") for capture in (new, old)]
    if failures[0] != failures[1]:
        return None, f"it gives {failures[0]}, and {failures[1]} was recorded"
    tensors = [
        [part if isinstance(part, Tensor) else part.get("weight sample") for part in _leaves(capture["output"])]
        for capture in (new, old)
    ]
    if len(tensors[0]) != len(tensors[1]):
        return None, "it has other outputs than were recorded"
    pairs = [(a, b) for a, b in zip(*tensors, strict=True) if b is not None and b.numel()]
    precisions = [
        *(capture["outcome"]["precision"] for capture in (new, old)),
        *(dtype_name(b.dtype) for _, b in pairs),
    ]
    errors = [error_of(a, b) for a, b in pairs]
    breach = next(filter(None, map(result_bound(precisions).breach, errors)), None)
    return max((error.largest for error in errors), default=None), breach and f"it has {breach}"
