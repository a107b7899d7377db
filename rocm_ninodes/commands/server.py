"""A real ComfyUI on 127.0.0.1, with this pack and its probe. All that it writes goes to a temporary folder."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..device.subprocess import end
from ..errors import NinodesError
from ..layout import FOLDER_NAME, PACK, copies_in, copy_pack
from ..text import write_atomically

Workflow = dict[str, dict[str, Any]]
"""In ComfyUI's API format."""

_PROBE = "rocm-ninodes-probe"
_PROBE_ENTRY = """
import importlib, sys, nodes
editor = sys.modules[nodes.NODE_CLASS_MAPPINGS["NinodesReport"].__module__].__package__
NODE_CLASS_MAPPINGS = importlib.import_module("..probe.sources", editor).NODE_CLASS_MAPPINGS
"""
"""A pack of its own, which loads after ours and registers the nodes of ours that no user's ComfyUI may have."""
_BOOT_SECONDS = 300


@dataclass(frozen=True)
class Host:
    """A ComfyUI installation, and how to start it."""

    folder: Path
    python: str = sys.executable
    flags: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (self.folder / "main.py").is_file() or not (self.folder / "comfy").is_dir():
            raise NinodesError(f"{self.folder} is not a ComfyUI folder. Give the folder that holds its main.py.")

    def start(self, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
        """Start the host's Python so that it leaves no bytecode behind."""
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", "PYTHONUTF8": "1", **options.pop("env", {})}
        try:
            return subprocess.Popen([self.python, *arguments], env={**environment, **self.environment}, **options)
        except OSError as error:
            raise NinodesError(f"{self.python} cannot be run ({error.strerror}). Give ComfyUI's Python.") from error

    def has_gpu(self) -> bool:
        """Whether its torch sees a CUDA or ROCm device. ComfyUI does not start without one unless it is told so."""
        code = "import torch; raise SystemExit(not torch.cuda.is_available() or torch.cuda.synchronize())"
        process = self.start("-c", code, stderr=subprocess.DEVNULL)
        try:
            return process.wait(_BOOT_SECONDS) == 0
        except subprocess.TimeoutExpired:
            raise NinodesError(f"{self.python} hangs when it asks torch for a GPU. Check the driver.") from None
        finally:
            end(process)

    def write_seeded(self, models: Path, names: Sequence[str]) -> None:
        """Write those of the named seeded model files that a models folder lacks."""
        if missing := [name for name in names if not (models / name).is_file()]:
            script = str(PACK / "nodes" / "probe" / "seeded.py")
            arguments = (script, str(self.folder.resolve()), str(models.resolve()), *missing)
            with self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
                output = process.communicate()[0].decode(errors="replace")
            if process.returncode:
                raise NinodesError(f"{self.python} could not write the seeded models:\n{output[-1500:]}")


class Server:
    """A running ComfyUI."""

    def __init__(self, process: "subprocess.Popen[bytes]", port: int, folder: Path) -> None:
        import requests  # one of ComfyUI's requirements, which the commands that start no server do without

        self.process, self.url, self.folder = process, f"http://127.0.0.1:{port}", folder
        self._session = requests.Session()
        self._session.trust_env = False  # no proxy
        self._session.headers["Connection"] = "close"

    def log(self) -> str:
        """All that it has printed."""
        return (self.folder / "server.log").read_text(encoding="utf-8", errors="replace")

    def call(self, path: str, body: Any = None) -> Any:
        """GET a path, or POST a body to it."""
        try:
            response = self._session.request("GET" if body is None else "POST", self.url + path, json=body, timeout=600)
        except OSError as error:
            if self.process.poll() is None:
                raise
            raise NinodesError(f"ComfyUI has stopped. The end of its log:\n{self.log()[-2000:]}") from error
        if not response.ok:
            raise NinodesError(f"ComfyUI refused the request: {_refusal(response.content)}")
        return response.json() if response.content else None

    def submit(self, workflow: Workflow) -> str:
        """Queue a workflow, and return its id."""
        answer = self.call("/prompt", {"prompt": workflow})
        if answer.get("node_errors"):  # it would run the valid outputs and skip the rest
            raise NinodesError(f"ComfyUI refused the request: {_refusal(json.dumps(answer).encode())}")
        return str(answer["prompt_id"])

    def wait(self, prompt_id: str) -> dict[str, Any]:
        """A finished workflow's history entry, with its status messages by name under "events"."""
        pause = 0.02
        while True:
            try:
                if entry := self.call(f"/history/{prompt_id}").get(prompt_id):
                    return {**entry, "events": dict(entry["status"]["messages"])}
            except OSError:
                pass  # it is going down, and the next call says so
            time.sleep(pause)
            pause = min(0.5, pause * 1.3)

    def run(self, workflow: Workflow) -> dict[str, Any]:
        """Run a workflow to its end. Raises if a node fails."""
        entry = self.wait(self.submit(workflow))
        if failure := entry["events"].get("execution_error"):
            raise NinodesError(f"Node {failure['node_id']} failed: {failure['exception_message'].strip()}")
        return entry


@contextmanager
def serve(
    host: Host,
    models: Sequence[Path] = (),
    *,
    checkpoints: Path | None = None,
    other_packs: bool = False,
    pack: Path | None = None,
) -> Iterator[Server]:
    """Run a host that sees its own models, those in `models`, and before all others those in `checkpoints`.

    With `other_packs` it also gets its own custom nodes and input folder. `pack` is a `custom_nodes` folder whose
    copy of this pack is to be used, in place of a fresh one.
    """
    root = host.folder.resolve()
    with tempfile.TemporaryDirectory(prefix="rocm-ninodes-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        packs = [FOLDER_NAME, _PROBE]
        paths = _model_paths([*models, root / "models"])
        (folder / "custom_nodes").mkdir()
        if checkpoints is not None:
            paths["checkpoints"] = {"checkpoints": str(checkpoints), "is_default": "true"}
        if pack is None:
            copy_pack(folder / "custom_nodes" / FOLDER_NAME)
        else:
            paths["pack"] = {"custom_nodes": str(pack.resolve())}
        flags = list(host.flags)
        if "--cpu" not in flags and not host.has_gpu():
            flags.append("--cpu")
        if other_packs:
            theirs = sorted(set((root / "custom_nodes").glob("*")) - set(copies_in(root / "custom_nodes")))
            packs += [other.name for other in theirs]
            paths["theirs"] = {"custom_nodes": str(root / "custom_nodes")}
            if (root / "input").is_dir():
                flags += ["--input-directory", str(root / "input")]
            if (root / "custom_nodes" / FOLDER_NAME).exists():  # the whitelist goes by name, and must skip that copy
                packs[0] = f"{_PROBE}-pack"
                (folder / "custom_nodes" / FOLDER_NAME).rename(folder / "custom_nodes" / packs[0])
        write_atomically(folder / "last" / _PROBE / "__init__.py", _PROBE_ENTRY.encode())
        paths["probe"] = {"custom_nodes": str(folder / "last")}
        (folder / "paths.yaml").write_text(json.dumps(paths, ensure_ascii=False), encoding="utf-8")

        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        flags += ["--listen", "127.0.0.1", "--port", str(port), "--base-directory", name, "--disable-auto-launch"]
        flags += ["--database-url", f"sqlite:///{(folder / 'comfyui.db').as_posix()}", "--disable-api-nodes"]
        flags += ["--extra-model-paths-config", str(folder / "paths.yaml"), "--cache-classic"]
        flags += ["--disable-all-custom-nodes", "--whitelist-custom-nodes", *packs]
        with (folder / "server.log").open("wb") as log:
            own = {"ROCM_NINODES_CACHE_DIR": str(folder / "cache"), "PYTHONUNBUFFERED": "1"}
            process = host.start(str(root / "main.py"), *flags, cwd=folder, stdout=log, stderr=log, env=own)
        try:
            yield _booted(Server(process, port, folder))
        finally:
            end(process)


def _model_paths(folders: Sequence[Path]) -> dict[str, dict[str, str]]:
    return {
        f"models{index}": {kind.name: str(kind.resolve()) for kind in sorted(folder.glob("*")) if kind.is_dir()}
        for index, folder in enumerate(folders)
    }


def _booted(server: Server) -> Server:
    deadline = time.monotonic() + _BOOT_SECONDS
    while time.monotonic() < deadline:
        try:
            loaded = all(server.call(f"/object_info/{node}") for node in ("NinodesVAEDecode", "NinodesProbeFacts"))
        except OSError:
            time.sleep(0.2)
            continue
        if not loaded:
            raise NinodesError(f"ComfyUI started without this pack. The end of its log:\n{server.log()[-3000:]}")
        return server
    raise NinodesError(f"ComfyUI did not answer in {_BOOT_SECONDS} s. The end of its log:\n{server.log()[-2000:]}")


def _refusal(body: bytes) -> str:
    try:
        answer = json.loads(body)
        problems = [(key, error) for key, node in answer["node_errors"].items() for error in node["errors"]]
        lines = [f"node {key}: {problem['message']} ({problem['details'][:200]})" for key, problem in problems]
        return "; ".join(lines) or str(answer["error"]["message"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return body.decode(errors="replace")[:500]
