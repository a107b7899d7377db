"""The `convert` command: one file, several, or folders of them."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import NinodesError
from ..text import printable
from .convert import OTHER_MEDIA, Conversion, convert_file
from .files import NoWorkflowError
from .twins import BLENDING, LOADERS, PREFIX, SAMPLERS, WITH_A_VAE

_KEPT_SUFFIXES = (".json", ".png")


def convert_all(sources: Sequence[Path], out: Path, to_stock: bool) -> int:
    """Print what each file gains. The exit status is 1 if some could not be converted, and 2 if none could."""
    if len(sources) == 1 and not sources[0].is_dir():
        _tell(convert_file(sources[0], out, to_stock=to_stock), out, to_stock)
        return 0
    if out.exists() and not out.is_dir():
        raise NinodesError(f"{out} is a file. For several workflows, name a folder after -o.")
    jobs = list(_jobs(sources, out))
    inputs = {os.path.realpath(source) for source, _, _ in jobs}
    if clash := next((target for _, target, _ in jobs if os.path.realpath(target) in inputs), None):
        raise NinodesError(f"{clash} is one of the inputs. Name another folder after -o.")
    done = failed = 0
    for source, target, named in jobs:
        print(printable(f"{source}:"))
        try:
            if os.path.isdir(source):
                raise NinodesError("this folder cannot be read. Check its permissions.")
            _tell(convert_file(source, target, to_stock=to_stock), target, to_stock, "  ")
            done += 1
        except NinodesError as error:
            if isinstance(error, NoWorkflowError) and not named:
                print("  Skipped: it holds no workflow.")
            else:
                print(printable(f"  Not converted: {error}"))
                failed += 1
    if not done:
        raise NinodesError("No workflow was converted. Name JSON files, saved pictures, or folders that hold some.")
    print(f"{done} converted, {failed} failed.")
    return int(failed > 0)


def gains(result: Conversion) -> str:
    """What the swapped nodes will do for the user, as a sentence."""
    stock = {kind.removeprefix(PREFIX) for kind in result.swapped if kind.startswith(PREFIX)}
    seams = " and shows no seams" if stock & set(BLENDING) else ""
    by_kind = {
        "loading explains a bad file, and takes less memory where ComfyUI would copy it": LOADERS,
        "sampling is guarded against black pictures, and faster where a shortcut wins its race": SAMPLERS,
        f"a VAE that the pack knows takes less memory{seams}": WITH_A_VAE,
    }
    found = [gain for gain, kinds in by_kind.items() if stock & set(kinds)]
    return f"Gain: {'; '.join(found)}." if found else "Gain: none, because no node was swapped for a ROCm twin."


def _tell(result: Conversion, target: Path, to_stock: bool, indent: str = "") -> None:
    lines = [*result.changes, *(f"left as it is: {line}" for line in result.left)]
    if not to_stock:
        lines.append(gains(result))
    if result.swapped and not to_stock:
        lines.append(
            "Its pictures will name these nodes, which prompt readers do not know. With the switch they do not."
        )
    lines.append(f"{len(result.changes)} changed. Wrote {target}")
    if result.earlier:
        lines.append(f"What that file held before is in {result.earlier}")
    print(*(indent + printable(line) for line in lines), sep="\n")


def _jobs(sources: Sequence[Path], out: Path) -> Iterator[tuple[Path, Path, bool]]:
    """Each input, its output, and whether the user has named it. No two get one output, whatever their case."""
    taken: set[str] = set()
    for source in dict.fromkeys(sources):
        for path in _files_in(source, out) if source.is_dir() else [source]:
            wanted = out / (path.relative_to(source) if source.is_dir() else path.name)
            if wanted.suffix.lower() not in _KEPT_SUFFIXES:
                wanted = wanted.with_suffix(".json")
            others = (wanted.with_stem(f"{wanted.stem} ({number})") for number in itertools.count(2))
            target = next(choice for choice in itertools.chain([wanted], others) if str(choice).lower() not in taken)
            taken.add(str(target).lower())
            yield path, target, path == source


def _files_in(folder: Path, out: Path) -> Iterator[Path]:
    """At any depth and through links, but for hidden ones and those in the output folder.

    A folder that cannot be read and a link that leads nowhere are listed too, so that converting them names the fault.
    """
    visited, unreadable = {out.resolve()}, list[OSError]()
    for parent, folders, names in os.walk(folder, onerror=unreadable.append, followlinks=True):
        if Path(parent).resolve() in visited and Path(parent) != folder:
            folders.clear()
            continue
        visited.add(Path(parent).resolve())
        shown = (name for name in folders if not name.startswith("."))
        folders[:] = sorted(shown, key=lambda name: (os.path.islink(Path(parent, name)), name))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.suffix.lower() in (*_KEPT_SUFFIXES, *OTHER_MEDIA) or not os.path.exists(path):
                yield path
    yield from (Path(error.filename) for error in unreadable)
