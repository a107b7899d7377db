"""The `rocm-ninodes` command. Each subcommand imports what it needs, so `install` and `convert` work without torch."""

import argparse
import io
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from . import __version__
from .commands.server import Host
from .errors import NinodesError, is_out_of_memory
from .layout import PACK, surrounding_comfyui
from .text import printable

Arguments = argparse.Namespace


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 for success, 1 for a check that failed, 2 for input that cannot be used."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:2] == ["bench", "compare"]:
        words[:2] = ["bench-compare"]
    arguments = _parser().parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows pipe cannot take every file name
    try:
        with _ending_tidily():
            return int(arguments.run(arguments))
    except (NinodesError, OSError) as error:
        _complain(str(error))
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "PIL", "av", "requests", "pydantic"):
            raise
        _complain(f"this needs {error.name}. Run it with the Python that runs ComfyUI.")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        _complain("there is not enough memory for this. Close other programs, or use a smaller file or size.")
    except KeyboardInterrupt:
        return 130
    return 2


def _complain(message: str) -> None:
    """A message may quote a stranger's file, or its name."""
    print(*map(printable, f"rocm-ninodes: {message}".split("\n")), sep="\n", file=sys.stderr)


@contextmanager
def _ending_tidily() -> Iterator[None]:
    """Being told to stop, or losing the terminal, unwinds as Ctrl+C does: servers and temporary folders go too."""
    with ExitStack() as undo:
        for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if threading.current_thread() is threading.main_thread() else ():
            if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
                undo.callback(signal.signal, number, signal.signal(number, lambda number, _: sys.exit(128 + number)))
        yield


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rocm-ninodes", description="Tools for the ROCm Ninodes ComfyUI pack.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[Arguments], int]) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        added.set_defaults(run=run)
        return added

    install = command("install", _install)
    install.add_argument("comfyui", type=Path, metavar="COMFYUI_DIR", help="a folder that holds custom_nodes")

    convert = command("convert", _convert)
    convert.add_argument(
        "source", type=Path, metavar="IN", help="a workflow as JSON, or a picture or an animation that holds one"
    )
    convert.add_argument("more", type=Path, nargs="*", metavar="IN", help="more of them; any may be a folder")
    convert.add_argument("-o", "--out", type=Path, required=True, help="the file to write; for several, their folder")
    convert.add_argument("--to-stock", action="store_true", help="swap our nodes for stock's")

    doctor = command("doctor", _doctor)
    doctor.add_argument("--comfyui", type=Path, metavar="DIR", help="also check this install")
    doctor.add_argument("--json", action="store_true", help="print JSON, for a bug report")

    selftest = command("selftest", _selftest)
    selftest.add_argument(
        "--json",
        type=Path,
        nargs="?",
        const=Path("ninodes-selftest.json"),
        metavar="FILE",
        help="also write every figure as JSON",
    )
    selftest.add_argument("--device", default="auto", help="a torch device; auto is the first GPU, or else the CPU")
    selftest.add_argument("--size", choices=("auto", "full", "small"), default="auto", help="auto is small on a CPU")

    bench = command("bench", _bench)
    bench.add_argument(
        "cases", nargs="*", metavar="CASE", help="built-in cases (default: all), or API-format workflows"
    )
    add_host_options(bench)
    bench.add_argument("--out", type=Path, default=Path("ninodes-bench"), help="the folder for the results")
    bench.add_argument("--runs", type=int, default=3, help="timed runs of each variant, at least 3")
    bench.add_argument(
        "--size", choices=("auto", "full", "small", "tiny"), default="auto", help="auto is small on a CPU"
    )
    bench.add_argument("--checkpoint", metavar="NAME", help="a real checkpoint for the flux case; also a full path")
    bench.add_argument("--wan-model", metavar="NAME", help="a real WAN 2.1 text-to-video model for the wan case")
    bench.add_argument(
        "--forecast", type=float, metavar="SPEED", help="compare the full run with forecast steps and with fewer steps"
    )
    bench.add_argument("--profile", action="store_true", help="also save PyTorch profiler traces")

    compare = command("bench-compare", _compare)
    for name in ("old", "new"):
        compare.add_argument(name, type=Path, metavar=name.upper(), help="a results.json, or its folder")

    prove = command("prove", _prove)
    prove.add_argument("ledger", type=Path, nargs="?", default=PACK / "proven_optimizations.yaml")
    prove.add_argument("--no-tests", action="store_true", help="do not run the tests that the entries name")

    replay = command("replay", _replay)
    replay.add_argument("paths", type=Path, nargs="+", metavar="PATH", help="captures, or folders of them")
    replay.add_argument("--tile-size", type=int, help="in place of the recorded tile; 0 is automatic")
    replay.add_argument(
        "--precision", choices=("auto", "fp32", "bf16", "fp16", "mixed"), default="auto", help="auto is as recorded"
    )
    replay.add_argument("--device", default="cpu", help="a torch device, such as cuda")
    add_host_options(replay)
    command("inspect", _inspect).add_argument("paths", type=Path, nargs="+", metavar="PATH")

    kernels = command("kernels", _kernels)
    kernels.add_argument("action", choices=("build",))
    kernels.add_argument("--target", default="gfx1151", help="an AMD architecture")
    kernels.add_argument("--out", type=Path, metavar="DIR", help="write code objects and a manifest here")
    kernels.add_argument("--warm", action="store_true", help="fill the cache that the nodes use")
    return parser


def add_host_options(parser: argparse.ArgumentParser) -> None:
    """The options that name a ComfyUI and say how to start it."""
    parser.add_argument("--comfyui", type=Path, metavar="DIR", help="the folder that holds ComfyUI's main.py")
    parser.add_argument("--python", default=sys.executable, help="the Python that runs it (default: this one)")
    parser.add_argument("--models", type=Path, metavar="DIR", help="a models folder besides its own")
    parser.add_argument("--flag", action="append", default=[], help="a flag for it, as in --flag=--bf16-vae")


def _own_comfyui(arguments: Arguments) -> Path | None:
    """The ComfyUI that was named, or the one in COMFYUI_PATH, or the one that this pack lies in."""
    named = arguments.comfyui or os.environ.get("COMFYUI_PATH") or surrounding_comfyui()
    return Path(named) if named else None


def _install(arguments: Arguments) -> int:
    """copy the pack into a ComfyUI's custom_nodes"""
    from .commands.install import install

    print(*map(printable, install(arguments.comfyui).split("\n")), sep="\n")
    return 0


def _convert(arguments: Arguments) -> int:
    """swap stock nodes for ours in a workflow, or back"""
    from .workflows.batch import convert_all

    return convert_all([arguments.source, *arguments.more], arguments.out, arguments.to_stock)


def _doctor(arguments: Arguments) -> int:
    """describe the device and the policy, and give advice"""
    from .doctor.findings import as_text, examine

    findings = examine(comfyui=_own_comfyui(arguments))
    print(json.dumps(findings, indent=1) if arguments.json else as_text(findings))
    return 0


def _selftest(arguments: Arguments) -> int:
    """check and time every path on this device, and say which precision to use"""
    from .selftest.session import selftest

    return selftest(arguments.device, arguments.size, arguments.json)


def _bench(arguments: Arguments) -> int:
    """time stock against ours in a real ComfyUI"""
    from .bench.results import faults
    from .bench.session import Request, run_benchmark

    if (folder := _own_comfyui(arguments)) is None:
        raise NinodesError("bench needs a ComfyUI. Name its folder with --comfyui or COMFYUI_PATH.")
    options = {name: getattr(arguments, name) for name in ("out", "runs", "size", "models", "checkpoint", "wan_model")}
    request = Request(arguments.cases, profile=arguments.profile, forecast=arguments.forecast, **options)
    results = run_benchmark(Host(folder, arguments.python, arguments.flag), request)
    return int(any(map(faults, results["cases"].values())))


def _compare(arguments: Arguments) -> int:
    """(also `bench compare`) fail if NEW is over 5 percent worse than OLD, beyond the noise"""
    from .bench.results import load_results, regressions

    old, new = (
        load_results(path / "results.json" if path.is_dir() else path) for path in (arguments.old, arguments.new)
    )
    if old["machine"]["device"] != new["machine"]["device"]:
        raise NinodesError(
            f"OLD ran on {old['machine']['device']} and NEW on {new['machine']['device']}. Use one machine."
        )
    found = regressions(old, new)
    print(*map(printable, found or ["No regression above 5% that exceeds the noise."]), sep="\n")
    return int(bool(found))


def _prove(arguments: Arguments) -> int:
    """check the ledger of proven optimizations against its recorded traces"""
    from .ledger.gates import prove_all

    return prove_all(arguments.ledger, not arguments.no_tests)


def _replay(arguments: Arguments) -> int:
    """run captures again and compare; with --comfyui, the whole node"""
    from .capture.replay import Settings
    from .commands.captures import replay_all

    host = Host(arguments.comfyui, arguments.python, arguments.flag) if arguments.comfyui else None
    settings = Settings(arguments.tile_size, arguments.precision, arguments.device)
    return replay_all(arguments.paths, settings, host, [arguments.models] if arguments.models else [])


def _inspect(arguments: Arguments) -> int:
    """show what captures hold"""
    from .commands.captures import inspect_all

    return inspect_all(arguments.paths)


def _kernels(arguments: Arguments) -> int:
    """compile the Triton kernels for an AMD GPU, on any machine"""
    from .kernels.build import build_all

    print(*map(printable, build_all(arguments.target, arguments.out, arguments.warm).split("\n")), sep="\n")
    return 0
