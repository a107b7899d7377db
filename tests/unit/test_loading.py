import io
import json
import os
from contextlib import contextmanager

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_vaes import noise

from rocm_ninodes.errors import NinodesError, UnsupportedError
from rocm_ninodes.loading import reader as reading
from rocm_ninodes.loading.completeness import check_complete
from rocm_ninodes.loading.header import read_header
from rocm_ninodes.loading.identity import HEAD_BYTES, container_of, model_kind
from rocm_ninodes.loading.lazy import LazyTensor, lazy_state_dict
from rocm_ninodes.loading.reader import Reader

GOOD = safetensors.torch.save({"a": noise(3, 4), "b": noise(5).half(), "none": noise(0, 2)}, {"made": "here"})
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool]


def header_of(data):
    assert container_of("m.safetensors", data[:HEAD_BYTES]) == "safetensors"
    return read_header("m.safetensors", io.BytesIO(data), len(data))


def crafted(layout, size=16, padding=b""):
    text = json.dumps(layout).encode() + padding
    return len(text).to_bytes(8, "little") + text + bytes(size)


def entry(begin, end, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}


@contextmanager
def opened(path, tensors, on_read=lambda count: None, **options):
    safetensors.torch.save_file(tensors, path)
    with open(path, "rb", buffering=0) as file:
        reader = reading.Reader(path.name, file, on_read, **options)
        try:
            with lazy_state_dict(reader, read_header(path.name, file, path.stat().st_size).entries) as state:
                yield state
        finally:
            reader.close()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (bytes(4096), "unfinished download"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "HTML"),
        ("<html><body>Sign in".encode("utf-16"), "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer.*git lfs pull"),
        (b'{"error":"Invalid username or password."}', "server's error message"),
        (b"GGUF\3\0\0\0" + bytes(64), "GGUF loader"),
        (b"PK\3\4" + bytes(64), "rename it to .ckpt"),
        (GOOD[:-4], "the last 4 bytes .* unfinished download"),
        (GOOD[:20], "inside its header"),
        (GOOD[:3], "inside its header"),
        ((10**8 + 1).to_bytes(8, "little") + b"{", "limit is 100,000,000"),
        (crafted([]), "not a JSON object"),
        (crafted({}), "no tensors"),
        (crafted({"a": entry(0, 8), "b": entry(4, 12)}), "'a' and 'b' overlap"),
        (crafted({"a": entry(10**9, 10**9 + 8)}), "far outside"),
        (crafted({"a": entry(0, 12)}), "do not fit its shape"),
        (crafted({"a": entry(0, 0, [0, 2**62, 2**62])}), "do not fit its shape"),
        (crafted({"a": entry(-8, 0)}), "no valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_explained(data, words):
    with pytest.raises(NinodesError, match=f"^m.safetensors .*{words}"):
        header_of(data)


def test_harmless_oddities_pass():
    assert header_of(GOOD + b"junk").stray_bytes == 4
    header = header_of(crafted({"__metadata__": {"steps": 5, "a": None}, "a": entry(8, 16)}, padding=b"  \0\0"))
    assert header.metadata == {"steps": "5", "a": "null"}
    assert header_of(crafted({"__metadata__": None, "a": entry(0, 8)})).metadata is None
    with pytest.raises(UnsupportedError, match="F4"):
        header_of(crafted({"a": entry(0, 1, dtype="F4")}))


@given(st.integers(0, 2**26))
def test_no_header_length_is_taken_for_another_kind_of_file(length):
    assert container_of("m.ckpt", (length + 2).to_bytes(8, "little") + b'{"a":{"dtype"') == "safetensors"


def check_or_refuse(data):
    try:
        container_of("m.safetensors", data[:HEAD_BYTES])
        entries = read_header("m", io.BytesIO(data), len(data)).entries.values()
    except NinodesError:
        return
    for each in entries:
        assert torch.empty(each.shape, dtype=each.dtype).nbytes == each.size
        assert not each.size or each.offset + each.size <= len(data)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(GOOD) - 1), st.binary(max_size=3)), max_size=3), st.integers(0, 40))
def test_a_mutated_file_is_sound_or_refused(edits, cut):
    data = bytearray(GOOD)
    for position, replacement in edits:
        data[position : position + 1] = replacement
    check_or_refuse(bytes(data[: len(data) - cut]))


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=4
)
counts = st.lists(st.integers(-1, 16), max_size=3)
entries = st.fixed_dictionaries(
    {"dtype": st.just("U8") | anything, "shape": counts | anything, "data_offsets": counts | anything}
)


@settings(max_examples=200)
@given(st.dictionaries(st.text(max_size=2), entries | anything, max_size=3))
def test_any_json_header_is_sound_or_refused(layout):
    check_or_refuse(crafted(layout))


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (["lora_unet_double_blocks_0.lora_up.weight", "lora_unet_double_blocks_0.alpha"], "a LoRA"),
        (["decoder.conv_in.weight", "encoder.conv_in.weight"], "a VAE"),
        (["model.diffusion_model.out.2.weight", "first_stage_model.decoder.conv_in.weight"], "a checkpoint"),
        (["double_blocks.0.img_attn.qkv.weight"], "a diffusion model"),
        (["encoder.block.0.layer.0.weight", "decoder.block.0.layer.0.weight", "encoder.block.1.x"], "a text encoder"),
        (["control_model.zero_convs.0.0.weight"], "a ControlNet"),
        (["weight"], None),
    ],
)
def test_the_kind_of_model_follows_from_its_names(names, kind):
    assert model_kind(names) == kind


def test_only_weights_that_always_run_are_required():
    present = ["blocks.0.ffn.weight"]
    assert check_complete("m", ["logvar.weight", "blocks.1.extra.weight"], present) == [
        "logvar.weight",
        "blocks.1.extra.weight",
    ]
    for name in ("final_layer.linear.weight", "blocks.1.ffn.weight"):
        with pytest.raises(NinodesError, match=name):
            check_complete("m", [name], present)


@pytest.mark.parametrize("positional", [True, False])
@pytest.mark.parametrize("stored", DTYPES)
def test_tensors_are_read_straight_into_their_place(tmp_path, monkeypatch, stored, positional):
    monkeypatch.setattr(reading, "PIECE_BYTES", 1024)
    if not positional:  # as on Windows
        monkeypatch.delattr(os, "preadv", raising=False), monkeypatch.delattr(os, "posix_fadvise", raising=False)
    tensor, sizes = (noise(101, 77) * 3).to(stored), []
    with opened(tmp_path / "m", {"w": tensor}, sizes.append, evict=True) as state:
        assert (state["w"].shape, state["w"].dtype, state["w"].numel(), sizes) == (tensor.shape, stored, 7777, [])
        same, wider = torch.empty_like(tensor).copy_(state["w"]), state["w"].to(torch.float64)
        assert state["w"].value is None
    assert torch.equal(same.double(), tensor.double())
    assert torch.equal(wider, tensor.double())
    assert (max(sizes), sum(sizes)) == (1024, 2 * tensor.nbytes)


def test_any_other_use_sees_the_real_values(tmp_path):
    tensor = noise(64, 64)
    with opened(tmp_path / "m", {"w": tensor, "v": tensor + 1}) as state:
        assert torch.equal(torch.empty(64, 64).T.copy_(state["v"]), tensor + 1)
        state["w"].mul_(2)
        assert torch.equal(torch.cat([state["w"][:3], state["v"].T]), torch.cat([2 * tensor[:3], tensor.T + 1]))
        assert torch.equal(torch.empty(64, 64).copy_(state["w"]), 2 * tensor)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_no_lazy_tensor_outlives_the_load_and_unused_ones_are_never_read(tmp_path, mode):
    sizes, tensors = [], {name: noise(64, 64, seed=seed) for seed, name in enumerate(["weight", "kept", "unused"])}
    with mode(), opened(tmp_path / "m", tensors, sizes.append) as state:
        layer, kept = torch.nn.Linear(64, 64, bias=False), state["kept"]
        layer.load_state_dict(state, strict=False, assign=True)
        assert isinstance(layer.weight, LazyTensor)
    assert (type(layer.weight), type(kept), sum(sizes)) == (torch.nn.Parameter, torch.Tensor, 2 * 64 * 64 * 4)
    assert torch.equal(layer.weight, tensors["weight"])
    assert torch.equal(kept, tensors["kept"])


@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be cut there")
def test_a_file_that_shrinks_is_explained(tmp_path):
    def load():
        with opened(tmp_path / "m", {"weight": noise(64, 64)}) as state:
            os.truncate(tmp_path / "m", 5000)
            torch.nn.Linear(64, 64, bias=False).load_state_dict(state)

    with pytest.raises(NinodesError, match=r"^m became shorter"):
        load()


def test_cancel_gets_through_load_state_dict(tmp_path):
    class Cancel(Exception):
        pass

    def cancel(count):
        raise Cancel

    with pytest.raises(Cancel), opened(tmp_path / "m", {"weight": noise(64, 64)}, cancel) as state:
        torch.nn.Linear(64, 64, bias=False).load_state_dict(state)


def test_a_mapped_read_gives_the_same_and_survives_a_file_that_shrinks(tmp_path):
    stored, path = torch.arange(1 << 18).remainder(999).half().view(512, 512), tmp_path / "file"
    path.write_bytes(safetensors.torch.save({"a": stored, "b": stored + 1}))
    with path.open("r+b", buffering=0) as file:
        entries = read_header("file", file, path.stat().st_size).entries
        reader = Reader("file", file, lambda count: None, mapped=True)
        reader._fill, fill = None, reader._fill
        assert torch.equal(reader.read(entries["b"], dtype=torch.float32), (stored + 1).float())
        if os.name != "nt":  # there a mapped file cannot shrink
            reader._fill = fill
            file.truncate(600_000)
            with pytest.raises(NinodesError, match="became shorter"):
                reader.read(entries["b"])
        reader.close()
