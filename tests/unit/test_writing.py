"""Files that we replace or leave half written, huge pictures, and names that are not ours."""

import io
import json
import os
import stat
import struct
import subprocess
import sys
import tracemalloc
import zlib

import pytest
from PIL import Image
from places import ROOT

from rocm_ninodes.bench.runner import file_stem
from rocm_ninodes.bench.session import case_labels
from rocm_ninodes.capture.writer import write_capture
from rocm_ninodes.loading.identity import bad_file
from rocm_ninodes.text import write_atomically, writing
from rocm_ninodes.workflows.building import node
from rocm_ninodes.workflows.files import read_workflow

API = {"1": node("CheckpointLoaderSimple", ckpt_name="a.safetensors")}
posix = pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes, pipes or sparse files")


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "in.json").write_text(json.dumps(API))
    return path


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_a_replaced_file_keeps_its_mode(cli, tmp_path, source, mode):
    (out := tmp_path / "out.json").write_text("earlier")
    out.chmod(mode)
    assert cli("convert", source, "-o", out)[0] == 0
    assert (stat.S_IMODE(out.stat().st_mode), "Ninodes" in out.read_text()) == (mode, True)
    write_atomically(new := tmp_path / "new", b"")
    assert new.stat().st_mode == source.stat().st_mode


@posix
def test_a_pipe_is_written_into(cli, tmp_path, source):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert cli("convert", source, "-o", pipe)[0] == 0
        assert json.load(reader)["1"]["class_type"] == "NinodesCheckpointLoaderSimple"
    assert pipe.is_fifo()


def test_the_next_capture_clears_what_a_killed_writer_left_and_nothing_else(tmp_path, monkeypatch):
    code = (
        "import os, pathlib, sys; from rocm_ninodes.records.partial import partial_file\n"
        "with partial_file(pathlib.Path(sys.argv[1]), None) as file: file.write(b'half'); file.flush(); os._exit(9)"
    )
    monkeypatch.setenv("ROCM_NINODES_CAPTURE_DIR", str(tmp_path))
    (theirs := tmp_path / ".download.part").write_bytes(b"theirs")
    with writing(tmp_path / "busy") as file:
        file.write(b"whole"), file.flush()
        assert subprocess.run([sys.executable, "-B", "-c", code, tmp_path / "killed"], cwd=ROOT).returncode == 9
        assert len(list(tmp_path.glob(".*.part"))) == 3
        capture = write_capture(lambda: ({"node": "Node"}, None), lambda value: {})
    assert set(tmp_path.iterdir()) == {theirs, tmp_path / "busy", capture}
    assert (tmp_path / "busy").read_bytes() == b"whole"


def huge_webp(file, size):
    (exif := Image.Exif())[0x0110] = "prompt:" + json.dumps(API)
    tail = b"EXIF" + struct.pack("<I", len(body := exif.tobytes())) + body + bytes(len(body) % 2)
    file.write(b"RIFF" + struct.pack("<I", 12 + size + len(tail)) + b"WEBPANMF" + struct.pack("<I", size))
    file.seek(size, io.SEEK_CUR)
    file.write(tail)


def huge_png(file, size):
    file.write(b"\x89PNG\r\n\x1a\n" + struct.pack(">I", size) + b"IDAT")
    file.seek(size + 4, io.SEEK_CUR)
    for chunk in (b"tEXtprompt\0" + json.dumps(API).encode(), b"IEND"):
        file.write(struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)))


@posix
@pytest.mark.parametrize("write", [huge_webp, huge_png])
def test_a_picture_of_19_hundred_megabytes_is_read_in_a_few(tmp_path, write):
    with (path := tmp_path / "picture").open("wb") as file:
        write(file, 1900 << 20)
    tracemalloc.start()
    try:
        assert read_workflow(path) == API
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_workflows_with_one_name_are_each_a_case_with_files_of_its_own():
    paths = ["a/w.json", "b/w.json", "c/W.json", "w json", "./forecast", "a/w.json"]
    labels = case_labels(paths)
    assert list(labels.values())[:2] == ["w.json", "w.json (2)"]
    assert len({file_stem(label).lower() for label in (*labels.values(), "forecast")}) == 6


def test_a_file_name_cannot_steer_the_terminal():
    assert str(bad_file("a\x1b[2J\n.ckpt", "is empty", "Again.")) == "a [2J .ckpt is empty. Again."
