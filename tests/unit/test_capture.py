import errno
import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from places import CAPTURES
from plain_vaes import noise

from rocm_ninodes.capture.reader import load_capture
from rocm_ninodes.capture.sources import upstream
from rocm_ninodes.capture.values import TAG, without_home
from rocm_ninodes.capture.weights import load_weights
from rocm_ninodes.capture.writer import write_capture
from rocm_ninodes.device.memory_limit import MemoryLimit
from rocm_ninodes.errors import CaptureError

DECODE = next((CAPTURES / "format-1").glob("*.pkl"))
SMALL = pickle.dumps(
    {
        "magic": "rocm-ninodes capture",
        "format": 1,
        "node": "n",
        "inputs": {"a": [1, (2.5, None)]},
        "decisions": [],
        "seconds": 1.0,
        "peak_bytes": 1,
    }
)


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_CAPTURE_DIR", str(tmp_path / "captures"))
    fields = {"node": "Node", "decisions": [], "seconds": 1.0, "peak_bytes": 0}
    return lambda weights=None, **inputs: write_capture(
        lambda: ({**fields, "inputs": inputs}, weights), lambda _: {"n": 1}
    )


def edited(folder, edit):
    shutil.copytree(DECODE.parent, folder, dirs_exist_ok=True)
    capture = pickle.loads(DECODE.read_bytes())
    edit(capture)
    (folder / DECODE.name).write_bytes(pickle.dumps(capture))
    return folder / DECODE.name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool])
def test_tensors_come_back_bit_for_bit(write, dtype):
    tensors = [noise(3, 4).to(dtype).T, noise(1)[0].to(dtype), noise(0, 4).to(dtype), noise(1).to(dtype).expand(3)]
    for loaded, tensor in zip(load_capture(write(x=tensors))["inputs"]["x"], tensors, strict=True):
        assert loaded.dtype == dtype
        assert torch.equal(loaded.double(), tensor.double())


def test_foreign_objects_are_described_and_plain_pickle_opens_the_file(write):
    loop = []
    loop.append(loop)
    path = write(model=torch.nn.ReLU(), size=torch.Size([2]), fake={TAG: "tensor"}, keys={1.5: 2}, loop=loop)
    inputs = pickle.loads(path.read_bytes())["inputs"]
    assert inputs["model"] == {TAG: "object", "type": "ReLU", "n": 1}
    assert (inputs["size"], inputs["fake"][TAG], inputs["keys"][TAG]) == ((2,), "object", "object")
    assert load_capture(path)["inputs"] == inputs


def test_no_home_path_goes_in(write, monkeypatch):
    monkeypatch.setenv("HOME", "/srv/someone"), monkeypatch.setenv("USERPROFILE", "/srv/someone")
    data = write(a="/srv/someone/x", b={r"C:\Users\some one\m.ckpt": "/home/someone/y"}).read_bytes()
    assert b"some" not in data
    assert without_home("/srv/someone-else/x") == "/srv/someone-else/x"


def test_weights_are_stored_once_and_narrow_only_where_nothing_is_lost(write):
    weights = {"half": noise(9).half().float(), "brain": noise(9).bfloat16().float() * 2**40, "full": noise(9)}
    paths = [write(weights), write(weights)]
    stored = load_weights(paths[0].parent, load_capture(paths[1])["weights"])
    assert len(list(paths[0].parent.iterdir())) == 3
    assert [stored[name].dtype for name in weights] == [torch.float16, torch.bfloat16, torch.float32]
    assert all(torch.equal(stored[name].float(), weights[name]) for name in weights)


def test_the_cap_stops_capturing_and_deletes_nothing(write, monkeypatch, caplog):
    monkeypatch.setenv("ROCM_NINODES_CAPTURE_GB", "0.001")
    first = write(x=noise(200_000))
    assert write(x=noise(200_000)) is None
    assert list(first.parent.iterdir()) == [first]
    assert "would pass its cap" in caplog.text


def test_a_full_disk_is_a_warning_and_leaves_no_partial_file(write, tmp_path, monkeypatch, caplog):
    def fill(path, mode):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "open", fill)
    assert write(x=1) is None
    assert not list((tmp_path / "captures").iterdir())
    assert "wrote no capture" in caplog.text


def test_a_cut_weights_file_is_rewritten_a_weight_at_a_time_and_within_the_cap(write, monkeypatch):
    weights = {f"w{index}": noise(50_000, seed=index) for index in range(20)}
    monkeypatch.setenv("ROCM_NINODES_CAPTURE_GB", "0.005")
    file = next(write(weights).parent.glob("vae-*"))
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    with MemoryLimit(1 << 30):
        noise(1)  # its imports are not part of the peak
    tracemalloc.start()
    with MemoryLimit(len(whole) // 4):
        path = write(weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (path.exists(), file.read_bytes() == whole, peak < len(whole) // 2) == (True, True, True)
    assert torch.equal(load_weights(file.parent, file.name)["w7"], weights["w7"])


class Runs:
    def __reduce__(self):
        return os.mkdir, ("made by a capture",)


def bomb():
    value = [0]
    for _ in range(40):
        value = [value, value]
    return pickle.dumps({**pickle.loads(SMALL), "inputs": {"a": value}})


def with_tensor(**fields):
    return pickle.dumps(
        {**pickle.loads(SMALL), "output": {TAG: "tensor", "dtype": "float32", "shape": [1], "data": b"1234", **fields}}
    )


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (SMALL[:-9], "cut short"),
        (b"<html>", "not a pickle"),
        (pickle.dumps([1]), "not a capture"),
        (pickle.dumps(Runs()), "refers to Python code"),
        (pickle.dumps(Runs(), 0), "refers to Python code"),
        (pickle.dumps(noise(1)), "refers to Python code"),
        (pickle.dumps({1}), "instruction"),
        (pickle.dumps({(1,): 2}), "dict key"),
        (b"\x80\x04\x8e" + (2**62).to_bytes(8, "little") + b".", "cut short"),
        (pickle.dumps({**pickle.loads(SMALL), "format": 4}), "format 4.*update"),
        (pickle.dumps({**pickle.loads(SMALL), "inputs": 2}), "inputs field"),
        (with_tensor(shape=[10**6, 10**6]), "declares the shape"),
        (with_tensor(shape=[0, 2**70], data=b""), "absurd"),
        (with_tensor(dtype="load"), "dtype"),
        (bomb(), "absurdly"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_strangers_file_gets_one_line(cli, tmp_path, monkeypatch, data, words):
    monkeypatch.chdir(tmp_path)
    Path("a.pkl").write_bytes(data)
    with pytest.raises(CaptureError, match=words):
        load_capture("a.pkl")
    status, output = cli("replay", "a.pkl")
    assert (status, output.count("\n"), os.listdir()) == (2, 1, ["a.pkl"])


@settings(max_examples=300)
@given(position=st.integers(0, len(SMALL) - 1), replacement=st.binary(max_size=4))
def test_a_mutated_capture_opens_or_is_refused(tmp_path_factory, position, replacement):
    path = tmp_path_factory.getbasetemp() / "mutated.pkl"
    path.write_bytes(SMALL[:position] + replacement + SMALL[position + 1 :])
    try:
        node = load_capture(path)["node"]
    except CaptureError as error:
        node = str(error)
    assert isinstance(node, str)


def plan_of(capture):
    return next(each for each in capture["decisions"] if each["name"] == "memory plan")


@pytest.mark.parametrize(
    ("edit", "status", "words"),
    [
        (lambda c: c.update(weights="vae-0123456789abcdef.safetensors"), 2, "weights are missing"),
        (lambda c: c.update(weights="../../secret"), 2, "names its weights"),
        (lambda c: c.update(computation={}), 2, "do not fit together"),
        (lambda c: c["decisions"].append({"name": "exec"}), 2, "does not know"),
        (lambda c: plan_of(c)["arguments"]["job"]["fields"].update(shape=(1, 10**9, 8, 8, 16)), 2, "absurdly larger"),
        (lambda c: plan_of(c).update(result=(768, (1,))), 1, "memory plan gives"),
        (lambda c: c["output"].update(data=bytes(len(c["output"]["data"]))), 1, "largest difference"),
        (lambda c: c.update(error={"type": "NonFiniteError"}), 1, "it succeeds"),
    ],
)
def test_a_changed_capture_fails(cli, tmp_path, edit, status, words):
    result, output = cli("replay", edited(tmp_path, edit))
    assert (result, output.count("\n")) == (status, 1)
    assert words in output


def test_changed_weights_are_refused(cli, tmp_path):
    path = edited(tmp_path, lambda capture: None)
    weights = next(tmp_path.glob("vae-*"))
    weights.write_bytes(weights.read_bytes()[:-4])
    assert "cut short or changed" in cli("replay", path)[1]


def test_other_settings_can_be_tried(cli):
    errors = {}
    for option in ("--tile-size=32", "--precision=bf16", "--device=cpu"):
        status, output = cli("replay", DECODE, option)
        assert status == 0, output
        errors[option] = float(output.split("error ")[1].split()[0])
    assert errors["--precision=bf16"] > 1e-3 > 1e-4 > errors["--tile-size=32"]
    assert "at least 32" in cli("replay", DECODE, "--tile-size=3")[1]
    assert "--device nonsense cannot be used" in cli("replay", DECODE, "--device=nonsense")[1]


def test_inspect_shows_what_a_capture_holds(cli, tmp_path):
    status, output = cli("inspect", DECODE)
    assert status == 0
    assert all(
        words in output for words in ("NinodesVAEDecode", "samples: tensor [1, 16,", "profile: gfx1151", "WanVAE")
    )
    assert "no capture" in cli("inspect", tmp_path)[1]
    assert "does not exist" in cli("inspect", tmp_path / "x")[1]
    (tmp_path / "a.pkl").touch()
    assert cli("inspect", tmp_path)[0] == 2


def test_only_nodes_that_a_replay_may_run_keep_their_inputs():
    prompt = {
        "1": {"class_type": "UNETLoader", "inputs": {"unet_name": "flux"}},
        "2": {"class_type": "LoraTagLoader", "inputs": {"model": ["1", 0], "text": "my secret", "more": ["3", 0]}},
        "3": {"class_type": "PrimitiveString", "inputs": {"value": "my secret"}},
        "4": {"class_type": "LoraLoader", "inputs": {"model": ["2", 0], "clip": ["1", 1], "lora_name": ["3", 0]}},
    }
    kept = upstream(prompt, ["4"])
    assert "secret" not in str(kept)
    assert (kept["4"], kept["1"], kept["2"]["class_type"]) == (prompt["4"], prompt["1"], "LoraTagLoader")
