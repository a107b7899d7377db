"""Every capture under data/captured is a regression test. This needs no ComfyUI."""

import subprocess
import sys

import pytest
import torch
from places import CAPTURES, ROOT

from rocm_ninodes.capture import recompute
from rocm_ninodes.capture.reader import load_capture
from rocm_ninodes.capture.replay import Settings, replay
from rocm_ninodes.capture.weights import load_weights
from rocm_ninodes.operations.convolution import gathering
from rocm_ninodes.vae import layers

ALL = sorted(CAPTURES.rglob("*.pkl"))
SEEDED = sorted((CAPTURES / "seeded").glob("*.pkl"))
DECODES = [path for path in SEEDED if "Decode" in path.name]


@pytest.mark.parametrize("path", ALL, ids=lambda path: str(path.relative_to(CAPTURES)))
def test_a_capture_replays(path):
    verdict = replay(path)
    assert verdict.mismatch is None
    assert ("in full" in verdict.checked) != ("the model itself was not run" in verdict.checked)


def test_the_committed_captures_cover_three_models_and_stay_small():
    assert [path.name.split("-")[0] for path in DECODES] == ["flux", "sd15", "wan"]
    assert all(replay(path).error < 1e-4 for path in DECODES)
    assert len([path for path in SEEDED if "Sampler" in path.name]) == 3
    assert sum(path.stat().st_size for name in ("seeded", "format-1") for path in (CAPTURES / name).iterdir()) < 25e6


def test_the_first_format_still_opens_whole():
    (path,) = (CAPTURES / "format-1").glob("*.pkl")
    capture = load_capture(path)
    assert (capture["format"], capture["output"].shape) == (1, (9, 48, 48, 3))
    assert replay(path).error < 1e-4


@pytest.mark.parametrize("path", DECODES, ids=lambda path: path.stem)
def test_a_decoder_without_halos_fails(path, monkeypatch):
    gather = gathering._gather

    def without_halo(x, top, left, block, *others):
        gather(x, top, left, block, *others)
        block[:, -1] = block[:, 0] = block[:, 1]

    monkeypatch.setattr(gathering, "_gather", without_halo)
    assert "largest difference" in replay(path).mismatch


def test_a_slightly_wrong_norm_fails(monkeypatch):
    monkeypatch.setattr(layers, "GROUP_EPSILON", 1e-3)
    assert replay(DECODES[0]).mismatch


def test_the_command_replays_a_folder_and_never_imports_comfyui():
    command = [sys.executable, "-X", "importtime", "-m", "rocm_ninodes", "replay", str(CAPTURES / "seeded")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("ok   ")) == (0, len(DECODES))
    assert result.stdout.count("was not run  ") == result.stdout.count("skipped  ") == len(SEEDED) - len(DECODES)
    assert "comfy" not in result.stderr


def test_a_capture_replays_in_mixed_within_its_own_bound(cli):
    for path in DECODES:
        verdict = replay(path, Settings(precision="mixed"))
        assert verdict.mismatch is None
        assert 1e-4 < verdict.error < 1.5e-3
    assert cli("replay", DECODES[0], "--precision", "mixed")[0] == 0


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "a corner"])
@pytest.mark.parametrize("path", DECODES[1:], ids=lambda path: path.stem)
def test_a_wrong_picture_does_not_match_itself(path, monkeypatch, whole):
    monkeypatch.setattr(recompute, "PLAIN_PIXELS", 10**6 if whole else 5000)
    capture, cpu = load_capture(path), torch.device("cpu")
    weights, computation = load_weights(path.parent, capture["weights"]), capture["computation"]
    checked, _, wrong = recompute.recompute(capture, weights, "auto", None, cpu)
    assert (wrong, "corner" in checked) == (None, not whole)
    monkeypatch.setattr(torch, "softmax", lambda scores, axis, out: out.fill_(1 / out.shape[axis]))
    engine = recompute.Recomputation(computation["network"], weights, "fp32", computation["tile"], "gfx1151", cpu)
    capture["output"] = engine.by_engine(computation["clip"])  # as an engine with that fault would have recorded
    _, error, wrong = recompute.recompute(capture, weights, "auto", None, cpu)
    assert (error, wrong.startswith("against plain torch")) == (0, True)
