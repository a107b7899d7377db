"""The targets of RULES.md, and how a benchmark's results bear on each."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from ..accuracy import EXACT
from ..comparison.judging import differs
from ..policy import MEMORY_SHARE
from ..records.outcome import OURS, STOCK
from .cases import ATTENTION_HEADS, ATTENTION_TOKENS, H3
from .results import fallbacks, faults

Cases = Mapping[str, Any]
MET, MISSED, UNMEASURED = "met", "missed", "not measurable here"
_OUTPUT_GROWTH = (169 - 17) * 320 * 320 * 3 * 4
_UNFOLDING = "stock, unfolding"
_LONG = "ours, 169 frames"
_CPU = ("cpu",)
_GPU = ("gfx1151",)
_FLUX = (*_GPU, "--checkpoint")
_WAN = (*_GPU, "--wan-model")


@dataclass(frozen=True)
class Target:
    """A figure that must be at least (">=") or at most ("<=") a limit."""

    text: str
    figure: Callable[[Cases], float]
    bound: str
    limit: float
    aim: float | None = None
    needs: tuple[str, ...] = ()
    """"cpu", "gfx1151", and the options of `bench` that name real weights."""
    clear: Callable[[Cases], bool] = lambda cases: True
    """Whether the times that it compares differ by more than the noise."""
    any_route: bool = False
    """Whether it may be met by a node that hands its work to stock's code."""


def _figure(case: str, variant: str, field: str, *nodes: str) -> Callable[[Cases], float]:
    """The median of a field, summed over nodes. With no nodes it is the whole workflow's."""

    def read(cases: Cases) -> float:
        whole = cases[case]["variants"][variant]
        values = [whole["nodes"][key][field] for key in nodes] or [whole[field]]
        return float(sum(median(value) if isinstance(value, list) else value for value in values))

    return read


def _ratio(case: str, above: str, below: str, field: str, *nodes: str) -> Callable[[Cases], float]:
    return lambda cases: _figure(case, above, field, *nodes)(cases) / _figure(case, below, field, *nodes)(cases)


def _saving(case: str, field: str, *nodes: str) -> Callable[[Cases], float]:
    return lambda cases: 100 * (1 - _ratio(case, OURS, STOCK, field, *nodes)(cases))


def _seconds(text: str, case: str, limit: float, needs: tuple[str, ...], *node: str) -> Target:
    return Target(text, _figure(case, OURS, "seconds", *node), "<=", limit, None, needs)


def _share(
    text: str, case: str, node: str, limit: float, aim: float | None, needs: tuple[str, ...], field: str = "seconds"
) -> Target:
    """Our figure, as a share of stock's."""
    return Target(text, _ratio(case, OURS, STOCK, field, node), "<=", limit, aim, needs)


def _fewer_operations(text: str, case: str, limit: float, aim: float | None, *nodes: str) -> Target:
    return Target(f"{text}: % fewer operations", _saving(case, "flops", *nodes), ">=", limit, aim, _CPU)


def _speed(text: str, case: str, baseline: str, limit: float, aim: float | None, node: str = "decode") -> Target:
    figure = _ratio(case, baseline, _like(baseline), "seconds", node)
    return Target(f"{text}: speed against {baseline}", figure, ">=", limit, aim, _CPU, _clear(case, baseline, node))


def _less_time(text: str, case: str, limit: float, needs: tuple[str, ...], *node: str) -> Target:
    return Target(text, _saving(case, "seconds", *node), ">=", limit, None, needs, _clear(case, STOCK, *node))


def _like(baseline: str) -> str:
    """Our variant under the same conditions. Unfolding is one: it turns oneDNN off for both sides."""
    return f"{OURS}, unfolding" if baseline.endswith("unfolding") else OURS


def _clear(case: str, baseline: str, *node: str) -> Callable[[Cases], bool]:
    def clear(cases: Cases) -> bool:
        variants = (cases[case]["variants"][label] for label in (baseline, _like(baseline)))
        return differs(*((variant["nodes"][node[0]] if node else variant)["seconds"] for variant in variants))

    return clear


def _memory(text: str, case: str, baseline: str, limit: float, aim: float) -> Target:
    figure = _ratio(case, _like(baseline), baseline, "peak_bytes", "decode")
    return Target(f"{text}: memory against {baseline}", figure, "<=", limit, aim, _CPU)


def _error(text: str, case: str, node: str) -> Target:
    return Target(f"{text}: largest difference", _figure(case, OURS, "difference", node), "<=", EXACT, None, _CPU)


def _length_memory(cases: Cases) -> float:
    long, short = (_figure("video-length", label, "peak_bytes", "decode")(cases) for label in (_LONG, OURS))
    return (long - short) / _OUTPUT_GROWTH


def _attention_rate(cases: Cases) -> float:
    teraflops = 4 * ATTENTION_TOKENS**2 * ATTENTION_HEADS * 128 / 1e12
    return teraflops / _figure("attention", OURS, "seconds", "attend")(cases)


def _memory_share(cases: Cases) -> float:
    return 100 * max(_figure(case, OURS, "memory_share")(cases) for case in ("flux", "wan") if case in cases)


def _load_memory(cases: Cases) -> float:
    return _figure("load", OURS, "peak_bytes", "load")(cases) / _figure("load", OURS, "model_bytes", "load")(cases)


def _small_decode(case: str, run: str, field: str, limit: float) -> Target:
    target = _share(f"{case}: {run} time against stock", case, "decode", limit, None, _CPU, field)
    return replace(target, any_route=case == "decode-64")


_MIXED_TIME = _ratio("upscale", f"{OURS}, mixed", STOCK, "seconds", "upscale")
_READ_TIME = _ratio("load", OURS, "plain read", "seconds", "load")
TARGETS = (
    _less_time("gfx1151, Flux 1024x1024: % less time", "flux", 78, _FLUX),
    _seconds("gfx1151, Flux 1024x1024: seconds", "flux", 110, _FLUX),
    _seconds("gfx1151, Flux checkpoint load: seconds", "flux", 30, _FLUX, "load"),
    _less_time("gfx1151, WAN 320x320x17: % less time", "wan", 5.6, _WAN),
    _seconds("gfx1151, WAN 320x320x17: sampling seconds", "wan", 93, _WAN, "sample"),
    _seconds("gfx1151, decode 1024x1024: seconds", "decode-1024", 10, _GPU, "decode"),
    _seconds("gfx1151, decode 2048x2048: seconds", "decode-2048", 10, _GPU, "decode"),
    _seconds("gfx1151, decode 320x320x17: seconds", "video-decode", 10, _GPU, "decode"),
    Target("gfx1151, attention at 33,600 tokens, packing included: TFLOPS", _attention_rate, ">=", 26, 35, _GPU),
    replace(
        _speed("", "wan-step", STOCK, 1.35, 1.75, "sample"),
        text="gfx1151, one step of WAN 14B at 640x640x81: speed against today's stock",
        needs=_GPU,
    ),
    _share("gfx1151, MiniMax H3 decode: time against today's stock", H3, "decode", 1.05, 0.9, _GPU),
    _share("gfx1151, MiniMax H3 decode: memory against stock", H3, "decode", 1.1, None, _GPU, "peak_bytes"),
    _share("gfx1151, sampling in fp8: time against today's stock", "fp8-sampling", "sample", 0.85, None, _GPU),
    _share("gfx1151, upscale: time against stock", "upscale", "upscale", 0.4, 0.2, _GPU),
    Target("gfx1151, upscale in mixed: time against stock", _MIXED_TIME, "<=", 0.3, 0.12, _GPU),
    _share("gfx1151, upscale: memory against stock", "upscale", "upscale", 0.5, None, _GPU, "peak_bytes"),
    Target("gfx1151, workflows: % of RAM in use", _memory_share, "<=", 100 * MEMORY_SHARE, None, _GPU),
    _less_time("forecast at speed 5: % less sampling time", "forecast", 78, (), "sample"),
    _less_time("gfx1151, Flux 1024x1024 with forecast: % less time", "forecast", 78, _FLUX),
    _error("decode 512", "decode-512", "decode"),
    _speed("decode 512", "decode-512", STOCK, 2.0, 3),
    _speed("decode 512", "decode-512", _UNFOLDING, 3.2, 5),
    _speed("decode 512", "decode-512", "stock, tiled", 6, 10),
    _memory("decode 512", "decode-512", STOCK, 0.7, 0.5),
    _memory("decode 512", "decode-512", _UNFOLDING, 0.3, 0.2),
    _error("decode 1024", "decode-1024", "decode"),
    _speed("decode 1024", "decode-1024", STOCK, 2.0, 3),
    _memory("decode 1024", "decode-1024", STOCK, 0.7, 0.5),
    _error("video decode", "video-decode", "decode"),
    _speed("video decode", "video-decode", STOCK, 1.8, 3),
    _speed("video decode", "video-decode", _UNFOLDING, 4, 7),
    _memory("video decode", "video-decode", _UNFOLDING, 0.6, 0.4),
    _error("LTX decode", "ltx-decode", "decode"),
    _speed("LTX decode", "ltx-decode", STOCK, 2, 3),
    _memory("LTX decode", "ltx-decode", _UNFOLDING, 0.6, 0.2),
    _error("Hunyuan decode", "hunyuan-decode", "decode"),
    _speed("Hunyuan decode", "hunyuan-decode", STOCK, 2, 3),
    _memory("Hunyuan decode", "hunyuan-decode", _UNFOLDING, 0.6, 0.2),
    _small_decode("decode-64", "warm", "seconds", 1.1),
    _small_decode("decode-64", "first", "first_seconds", 1.5),
    _small_decode("decode-256", "warm", "seconds", 1.1),
    _small_decode("decode-256", "first", "first_seconds", 1.5),
    Target("9.9x the frames: time", _ratio("video-length", _LONG, OURS, "seconds", "decode"), "<=", 11.4, None, _CPU),
    Target("9.9x the frames: added memory over added output", _length_memory, "<=", 1.15, None, _CPU),
    _error("encode", "encode", "encode"),
    _speed("encode", "encode", STOCK, 1.3, 2, "encode"),
    _error("video encode", "video-encode", "encode"),
    _speed("video encode", "video-encode", STOCK, 1.3, 2, "encode"),
    _error("upscale", "upscale", "upscale"),
    _speed("upscale", "upscale", _UNFOLDING, 1.5, None, "upscale"),
    _share("upscale: time against stock", "upscale", "upscale", 1, None, _CPU),
    _speed("load", "load", STOCK, 1.3, None, "load"),
    _speed("load", "load", "stock, no mmap", 2, None, "load"),
    Target("load: time against a plain read (an aim)", _READ_TIME, "<=", 1.1, None, _CPU),
    Target("load: memory against the model's size", _load_memory, "<=", 1.15, 1.05, _CPU),
    _share("small load: time against stock", "load-small", "load", 1.1, None, _CPU),
    _error("WAN sampling", "wan-sampling", "sample"),
    _fewer_operations("WAN sampling", "wan-sampling", 4, 5.6, "sample"),
    _fewer_operations("WAN sampling and decode", "wan", 5.6, None, "sample", "decode"),
)


class _Watched(dict[str, Any]):
    """Cases that note which of them a figure reads."""

    def __init__(self, cases: Cases) -> None:
        super().__init__(cases)
        self.read: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        return self.read.setdefault(name, super().__getitem__(name))


def judge(cases: Cases, conditions: set[str]) -> list[dict[str, Any]]:
    """Each target as met, missed or not measurable, given which of the targets' needs hold, and "full size"."""
    return [
        {"text": target.text, "limit": f"{target.bound} {target.limit:g}", **_judge(target, cases, conditions)}
        for target in TARGETS
    ]


def _judge(target: Target, cases: Cases, conditions: set[str]) -> dict[str, Any]:
    watched = _Watched(cases)
    lacking = [need for need in (*target.needs, "full size") if need not in conditions]
    try:
        figure = target.figure(watched)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        figure, lacking = math.nan, lacking or ["a run of its case"]
    if any(map(faults, watched.read.values())):
        return {"figure": None, "status": MISSED, "note": "our result is wrong"}
    if lacking:
        return {"figure": None, "status": UNMEASURED, "note": f"needs {' and '.join(lacking)}"}
    if not target.any_route and any(fallbacks(case, name.startswith("load")) for name, case in watched.read.items()):
        return {"figure": figure, "status": MISSED, "note": "our node did not run its own code"}
    if not target.clear(cases):
        return {"figure": figure, "status": MISSED, "note": "no gain beyond the noise"}
    holds = operator.ge if target.bound == ">=" else operator.le
    note = "" if target.aim is None else f"aim of {target.aim:g} {MET if holds(figure, target.aim) else MISSED}"
    return {"figure": figure, "status": MET if holds(figure, target.limit) else MISSED, "note": note}
