"""Fused attention and fused linear inside a compiled model. The kernels' references stand in for them."""

import functools
import gc
import importlib

import pytest
import quantized
import torch
from comfy_host import call, latent, management, on_one_host, pack, prompt

pytestmark = [on_one_host, pytest.mark.no_cover]
attention = importlib.import_module("comfy.ldm.modules.attention")
ops = importlib.import_module("comfy.ops")
BOTH = {"fused attention", "fused linear"}


@pytest.fixture
def launched(gfx1151, monkeypatch):
    """The name of the operation of each launch."""
    names, kernels = [], pack("rocm_ninodes.kernels.launch").Kernels({}, "references", forced=True)

    def launch(variant, grid, *arguments):
        names.append(variant.operation.name)
        variant.reference(*arguments)

    for variant in pack("rocm_ninodes.kernels.ops").VARIANTS.values():
        kernels.launches[variant] = functools.partial(launch, variant)
    for kind in ("attention", "linear"):
        monkeypatch.setattr(pack(f"rocm_ninodes.operations.{kind}.fused"), "prepared", lambda *given: kernels)
    monkeypatch.setattr(pack("rocm_ninodes.operations.linear.forms"), "LEAST_WEIGHTS", 1 << 12)
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "force"), monkeypatch.setenv("TRITON_INTERPRET", "1")
    for module in ("flux.math", "wan.model"):  # the default on gfx1151
        monkeypatch.setattr(f"comfy.ldm.{module}.optimized_attention", attention.attention_pytorch)
    yield names
    torch._dynamo.reset(), management.unload_all_models(), gc.collect()


class Block(torch.nn.Module):
    def __init__(self, operations):
        super().__init__()
        self.qkv = operations.Linear(256, 64, bias=False, dtype=torch.float16)

    def forward(self, x, transformer_options):
        tokens = self.qkv(x)
        return attention.attention_pytorch(tokens, tokens, tokens, 1, transformer_options=transformer_options)


class Small(torch.nn.Module):
    """It is traced in a fraction of the time that a real model takes."""

    dtype = torch.float16

    def __init__(self, stored):
        super().__init__()
        self.block = Block(quantized.operations_for(stored, self.dtype) if stored else ops.disable_weight_init)
        if stored:
            quantized.quantize(self, stored, self.dtype)
        else:
            self.block.qkv.weight.data = latent(64, 256)["samples"].half() / 16

    def forward(self, x, timestep, transformer_options, **others):
        tokens = x.movedim(1, -1).flatten(1, 2).repeat(1, 1, 16)
        return self.block(tokens, transformer_options)[..., :16].mT.reshape(x.shape)


def small(stored=None):
    model = call("UNETLoader", unet_name="seeded_flux.safetensors")
    model.model.diffusion_model = Small(stored)
    model.set_model_compute_dtype(torch.float16)
    return model


def sampled(node, model, edge=4, steps=2, seed=0):
    shape = (1, 16, 2, edge, edge) if "WAN" in type(model.model).__name__ else (1, 16, edge, edge)
    conds = {"positive": prompt(), "negative": prompt(seed=2), "cfg": 2.0}
    return call(node, model=model, latent_image=latent(*shape), steps=steps, seed=seed, **conds)["samples"]


def used():
    return set(pack("nodes.run.running").RECENT[-1].used)


def as_object_patch(model, compiled):
    model.add_object_patch("diffusion_model", compiled(model.get_model_object("diffusion_model")))


def one_block(model, compiled):
    model.add_object_patch("diffusion_model.block", compiled(model.get_model_object("diffusion_model.block")))


def its_forward(model, compiled):
    denoiser = model.model.diffusion_model
    denoiser.forward = compiled(denoiser.forward)


def in_place(model, compiled):
    model.model.diffusion_model.compile(**compiled.keywords)


def in_a_wrapper(model, compiled):
    step = compiled(lambda apply, x, time, conds: apply(x, time, **conds), fullgraph=False)
    model.set_model_unet_function_wrapper(
        lambda apply, given: step(apply, given["input"], given["timestep"], given["c"])
    )


def as_stocks_node_does(model, compiled):
    from comfy_api.torch_helpers import set_torch_compile_wrapper
    from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

    set_torch_compile_wrapper(model, **compiled.keywords, options={"guard_filter_fn": skip_torch_compile_dict})


def counting(model, how, fullgraph=True, then="eager"):
    """Compile it. Returns the list to which each new graph adds its operators."""
    graphs = []

    def backend(graph, inputs, **options):
        graphs.append({str(node.target) for node in graph.graph.nodes})
        return torch._dynamo.lookup_backend(then)(graph, inputs)

    torch._dynamo.reset()
    how(model, functools.partial(torch.compile, backend=backend, fullgraph=fullgraph))
    return graphs


@pytest.mark.parametrize("how", [as_object_patch, one_block, its_forward, in_place, in_a_wrapper, as_stocks_node_does])
def test_both_kernels_run_in_as_many_graphs_as_stock_has(launched, how):
    found = []
    for node in ("KSampler", "NinodesKSampler"):
        graphs = counting(model := small(), how)
        sizes = (4, 4, 6, 8) if how is as_stocks_node_does else (4, 4)
        found.append(([sampled(node, model, edge, seed=seed) for seed, edge in enumerate(sizes)], graphs))
        assert bool(launched) == (node != "KSampler")
    (expected, stocks_graphs), (results, our_graphs) = found
    assert (len(our_graphs), used()) == (len(stocks_graphs), BOTH)
    assert all(any(name in target for graph in our_graphs for target in graph) for name in ("fused_att", "fused_lin"))
    for result, right in zip(results, expected, strict=True):
        assert (result - right).norm() < 0.01 * right.norm()


def test_one_compiled_model_gains_with_our_sampler_and_runs_nothing_of_ours_with_stocks(launched):
    graphs = counting(model := small(), as_stocks_node_does)
    results = []
    for node in ("KSampler", "NinodesKSampler") * 2:
        launched.clear()
        results.append(sampled(node, model))
        assert set(launched) == (set() if node == "KSampler" else {"linear", "pack_keys", "attention"})
    assert (len(graphs), torch.equal(results[0], results[2])) == (2, True)


@pytest.mark.parametrize(("stored", "is_fused"), [("scaled fp8", True), ("int8", False)])
def test_fp8_reaches_the_kernel_and_int8_keeps_comfyuis(launched, stored, is_fused):
    found = []
    for node in ("KSampler", "NinodesKSampler"):
        graphs = counting(model := small(stored), as_stocks_node_does, fullgraph=False, then="aot_eager")
        found.append((sampled(node, model), len(graphs)))
    (expected, stocks_graphs), (result, our_graphs) = found
    assert (our_graphs, "fused linear" in used()) == (stocks_graphs, is_fused)
    assert (result - expected).norm() < 0.01 * expected.norm()


def test_what_cannot_work_there_says_so(launched, monkeypatch, said):
    monkeypatch.setattr(attention, "attention_pytorch", attention.attention_basic)
    counting(model := small("fp8"), as_stocks_node_does, fullgraph=False)
    sampled("NinodesKSampler", model, steps=1)
    text = said()
    assert "weights are dequantized on every call, because the model is compiled" in text
    assert "--use-pytorch-cross-attention" in text


@pytest.mark.parametrize("family", ["wan", "flux"])
def test_with_inductor_the_result_is_as_near_to_fp32_as_compiled_stocks(launched, family):
    """One block is compiled, into scalar code, because every further kernel costs seconds of the C++ compiler."""
    model = call("UNETLoader", unet_name=f"seeded_{family}.safetensors")
    truth = sampled("KSampler", model, steps=1)
    model.set_model_compute_dtype(torch.float16)
    block = f"diffusion_model.{'blocks' if family == 'wan' else 'single_blocks'}.0"
    as_stocks_node_does(model, functools.partial(torch.compile, backend="inductor", keys=[block]))
    with importlib.import_module("torch._inductor.config").patch({"cpp.vec_isa_ok": False}):
        stocks, ours = ((sampled(node, model, steps=1) - truth).norm() for node in ("KSampler", "NinodesKSampler"))
    assert (used(), 0 < ours <= 1.1 * stocks) == (BOTH, True)
