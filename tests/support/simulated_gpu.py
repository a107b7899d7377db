"""A device that says "cuda:0, gfx1151" and computes on the CPU. Unaltered ComfyUI takes its AMD path on it.

It refuses mixed devices and CPU-only operators, hands out memory full of NaN, and counts operators and waits. Its
`time.perf_counter` is a paper clock that each operator advances, so races repeat, and are won as on paper. It needs
the CUDA build of torch 2.14, whose private hooks it uses, and a process of its own: see `gpu_site`.
"""

import collections
import contextlib
import ctypes
import functools
import importlib
import math
import os
import sys
import threading
import time
import types
import weakref

import psutil
import torch
from places import ROOT
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

sys.path.append(str(ROOT))
from rocm_ninodes.device.operands import tensors_in
from rocm_ninodes.kernels.operation import ALIGNMENT
from rocm_ninodes.kernels.ops import VAE_OPERATIONS, VARIANTS
from rocm_ninodes.selftest import paper

GPU, GB = torch.device("cuda", 0), 2**30
_ATTENTION, _READS = paper.ATTENTION, paper.READS
_ANY_DEVICE = ("index", "index_put_", "_has_compatible_shallow_copy_type")
state = types.SimpleNamespace(
    clock=0.0, allocated=0, counts=[], shapes_only=False, memory=None, references="SIMULATED_REFERENCES" in os.environ
)
state.paged, state.page_out = 0, lambda size: None
"""The bytes in DynamicVRAM's pages, and how its library makes way for a tensor."""
_SMALL_BYTES, _LARGE_BYTES = 1 << 16, 1 << 25


_addressed = collections.deque(maxlen=32)


class Count:
    def __init__(self):
        self.operators, self.waits, self.steps = collections.Counter(), collections.Counter(), []
        self.libraries, self.before, self.peak_bytes = set(), state.allocated + state.paged, 0

    @property
    def seconds(self):
        return sum(step.seconds for step in self.steps)


@contextlib.contextmanager
def counted():
    state.counts.append(Count())
    try:
        yield state.counts[-1]
    finally:
        state.counts.pop()


@contextlib.contextmanager
def switched(**settings):
    """`references`: a kernel's reference runs in place of the interpreter, which is slow.

    `shapes_only`: nothing is computed, so that work of any size can be counted. Every value reads as zero. With
    "but small", small tensors keep their values, as a sampler's sigmas must.

    `memory`: the bytes that the device and the system share, which tensors on the device then use up. Without it the
    device always says that it has 22 of 24 GB free.
    """
    before = {name: getattr(state, name) for name in settings}
    vars(state).update(settings)
    try:
        yield
    finally:
        vars(state).update(before)


def _note(steps):
    state.clock += sum(step.seconds for step in steps)
    for count in state.counts:
        count.operators[steps[-1].name] += 1
        count.steps += steps
        if "mm" in steps[-1].name:
            count.libraries.add(str(torch.backends.cuda.preferred_blas_library()).rpartition(".")[2].lower())


def has_room(size):
    if state.memory and size > _device_memory()[0]:
        state.page_out(size - _device_memory()[0])
    return not state.memory or size <= _device_memory()[0]


def _allocate(tensor, passing):
    """Count a new tensor until its memory is freed, and for a moment the bytes that its operator needs besides."""
    storage = tensor.untyped_storage()
    if not has_room(storage.nbytes() + passing):
        raise torch.cuda.OutOfMemoryError("HIP out of memory")
    state.allocated += storage.nbytes()
    weakref.finalize(storage, _free, storage.nbytes())
    for count in state.counts:
        count.peak_bytes = max(count.peak_bytes, state.allocated + state.paged + passing - count.before)


def _free(size):
    state.allocated -= size


def _wait(kind):
    for count in state.counts:
        count.waits[kind] += 1


def _has_quantized(types):
    """Such a tensor wraps ours, and its own operators come back here."""
    return any(kind.__name__ == "QuantizedTensor" for kind in types)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return NotImplemented if _has_quantized(types) else _run(func, args, kwargs or {})

    def tolist(self):  # torch refuses this for any subclass
        return self.cpu().tolist()

    def data_ptr(self):
        _addressed.append(weakref.ref(self))
        return super().data_ptr()


def _flash(q, k, v, *others, **options):
    """Its result lies by token, as on a GPU."""
    out = q.new_empty(*q.shape[:-3], q.shape[-2], q.shape[-3], v.shape[-1]).transpose(-2, -3)
    if not state.shapes_only:
        widened = (
            x.float() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in (q, k, v, *others)
        )
        out.copy_(_ATTENTION(*widened, **options))
    return out


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if _has_quantized(types):
            return NotImplemented
        if paper.decomposes(func) and not (func is _ATTENTION and isinstance(args[0], OnGpu)):
            with self:
                return func._op_dk(paper.COMPOSITE, *args, **kwargs or {})
        return _run(func, args, kwargs or {})


def _alias(tensor):
    storage = tensor.untyped_storage()
    if state.shapes_only and storage.device.type != "meta":
        storage = torch.UntypedStorage(storage.nbytes(), device="meta")
    empty = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.size(), tensor.stride())


def _wrap(tensor, kind=OnGpu):
    return torch.Tensor._make_subclass(kind, tensor, False, dispatch_device=True, device_for_backend_keys=GPU)


@functools.cache
def _on_gpu(kind):
    if kind is torch.Tensor:
        return OnGpu
    return kind if issubclass(kind, OnGpu) else type(kind.__name__, (kind, OnGpu), {"__module__": kind.__module__})


def _as_subclass(tensor, kind):
    """Torch gives each result of a plain subclass, as GGUF's tensors are, that class. Here it is on the device too."""
    with _disable_current_modes():
        if isinstance(tensor, OnGpu):
            return _wrap(_unwrap(tensor), _on_gpu(kind))
        return torch._C.TensorBase.as_subclass(tensor, kind.__bases__[0] if issubclass(kind, OnGpu) else kind)


def _unwrap(value):
    if not isinstance(value, OnGpu):
        return value
    with torch._C._DisableTorchDispatch():
        return _alias(value)


def _mapped(change, value):
    """With each tensor in it changed."""
    if isinstance(value, (list, tuple)):
        values = [each if isinstance(each, int) else _mapped(change, each) for each in value]
        return values if isinstance(value, list) else tuple(values)
    return change(value) if isinstance(value, torch.Tensor) else value


def _compute(func, name, args, kwargs):
    if func is torch.ops.aten.bmm.dtype:  # a GPU has it, and a CPU does not
        assert args[0].itemsize == 2
        return torch.bmm(args[0].float(), args[1].float())
    if func is _ATTENTION:
        return _flash(*args, **kwargs)
    if state.shapes_only and name == "nonzero":
        return args[0].new_empty(0, args[0].ndim, dtype=torch.int64)
    if state.shapes_only and name == "batch_norm_update_stats":  # it has no meta form
        return args[0].new_empty(args[0].shape[1]), args[0].new_empty(args[0].shape[1])
    if state.shapes_only and name in _READS:
        return True
    if state.shapes_only and not func.is_view and "empty" not in name:
        return _by_shapes(func, args, kwargs)
    result = func(*args, **kwargs)
    return result.fill_(torch.nan) if "empty" in name and result.is_floating_point() and result.itemsize > 1 else result


def _layout(x):
    return x.shape, x.stride(), x.dtype, x.device


_results = {}
"""By an operator and its operands' layouts: the place of the operand that it returns, or a new tensor's layout."""


def _by_shapes(func, args, kwargs):
    """Torch works out most shapes in Python, which takes longer than all the rest of the simulation."""
    given = (*args, *kwargs.values())
    key, tensors = (func, *kwargs, repr(_mapped(_layout, given))), tensors_in(given)
    if isinstance(known := _results.get(key), int):
        return tensors[known]
    if known:
        return torch.empty_strided(*known[:2], dtype=known[2], device="meta")
    before, result = list(map(_layout, tensors)), func(*args, **kwargs)
    if isinstance(result, torch.Tensor) and result.is_meta and list(map(_layout, tensors)) == before:
        if places := [place for place, x in enumerate(tensors) if x is result]:
            _results[key] = places[0]
        elif all(x.untyped_storage() is not result.untyped_storage() for x in tensors):
            _results[key] = _layout(result)
    return result


def _read_back(tensor):
    """A verdict, such as "all are finite", is true."""
    return torch.full_like(tensor, tensor.dtype == torch.bool, device="cpu") if tensor.is_meta else tensor


def _moved_unread(tensor, dtype, to_gpu):
    """A large weight that is loaded or offloaded takes no real memory on either side."""
    moved = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta" if to_gpu else "cpu")
    if to_gpu:
        _allocate(moved, 0)
    return _wrap(moved) if to_gpu else moved


def _is_small(func, args, kwargs):
    tensors = tensors_in((*args, *kwargs.values()))
    storages = [each.untyped_storage() for each in tensors]
    if "empty" in func.__name__ or any(each.device.type == "meta" or each.nbytes() > _SMALL_BYTES for each in storages):
        return False
    sizes = [each for each in args[:2] if isinstance(each, (list, tuple)) and all(isinstance(n, int) for n in each)]
    return not sizes or math.prod(sizes[0]) <= _SMALL_BYTES


def _run(func, args, kwargs):
    if func is torch.ops.prim.device.default:
        return GPU
    if state.shapes_only == "but small" and _is_small(func, args, kwargs):
        with switched(shapes_only=False):
            return _run(func, args, kwargs)
    name, device = func.__name__.split(".")[0], kwargs.get("device")
    tensors = tensors_in((*args, *kwargs.values()))
    from_gpu = any(isinstance(each, OnGpu) for each in tensors)
    to_gpu = from_gpu if device is None else torch.device(device).type == "cuda"
    if name == "copy_":
        to_gpu, from_gpu = (isinstance(each, OnGpu) for each in args[:2])
    if not (from_gpu or to_gpu):
        return func(*args, **kwargs)

    transfer = name in ("copy_", "_to_copy") and from_gpu != to_gpu
    mixed = from_gpu and any(not isinstance(each, OnGpu) and each.ndim for each in tensors)
    if func.namespace == "mkldnn" or (mixed and not transfer and name not in _ANY_DEVICE):
        raise RuntimeError(f"Expected all tensors to be on the same device: {func}")
    if name in _READS or (transfer and (to_gpu or not kwargs.get("non_blocking"))):
        _wait("upload" if transfer and to_gpu else "download" if transfer else "item")

    if state.shapes_only == "but small" and transfer and name == "_to_copy" and args[0].nbytes > _LARGE_BYTES:
        return _moved_unread(args[0], kwargs.get("dtype"), to_gpu)

    plain_args, plain_kwargs = _mapped(_unwrap, args), {key: _mapped(_unwrap, each) for key, each in kwargs.items()}
    if device is not None and to_gpu:
        plain_kwargs["device"] = torch.device("meta" if state.shapes_only and not transfer else "cpu")
    if state.shapes_only and not to_gpu:
        plain_args = _mapped(_read_back, plain_args)
    given = dict(zip(map(id, tensors_in((*plain_args, *plain_kwargs.values()))), tensors, strict=True))
    result = _compute(func, name, plain_args, plain_kwargs)
    if not transfer and (steps := paper.steps_of(func, plain_args, plain_kwargs, result)):
        _note(steps)

    def placed(value):
        if id(value) in given and func._schema.is_mutable:
            return given[id(value)]
        if to_gpu and func.is_view:
            with torch.inference_mode(args[0].is_inference()), torch._C._DisableTorchDispatch():
                return _wrap(_alias(value))
        if to_gpu and name != "_unsafe_view":
            _allocate(value, args[1][0].nbytes * value[0, 0].numel() if name == "convolution" else 0)
        return _wrap(value) if to_gpu else value

    return _mapped(placed, result)


def _from_triton(interpret, executor, *arguments):
    kernel, named = executor.fn.__name__, dict(zip(executor.arg_names, arguments, strict=True))
    constants = {name: value for name, value in named.items() if name.isupper()}
    types = {name: f"*{_TYPES[value.dtype]}" for name, value in named.items() if isinstance(value, torch.Tensor)}
    variant = next(
        each
        for each in VARIANTS.values()
        if (each.operation.name, each.constants) == (kernel, constants)
        and all(each.argument_type(name) == kind for name, kind in types.items())
    )
    given = {name: named[name] for name in variant.operation.parameters}
    _launch(variant, executor.grid, given, lambda *plain: interpret(executor, *plain, *constants.values()))


def _from_hip(variant, grid, values):
    """A pointer stands for the tensor whose address was asked for in its turn."""
    given = dict(zip(variant.operation.parameters, values, strict=True))
    pointers = [name for name in given if variant.argument_type(name).startswith("*")]
    for name, tensor in zip(pointers, list(_addressed)[-len(pointers) :], strict=True):
        assert given[name] == torch.Tensor.data_ptr(tensor()), name
        given[name] = tensor()
    assert grid == variant.grid(given)
    _launch(variant, grid, given, None)


def _launch(variant, grid, given, interpret):
    """Every kernel launch comes by here. It must meet what the compiled kernel takes for granted."""
    for name, value in given.items():
        kind, declared = variant.argument_type(name), variant.operation.arguments[name]
        is_tensor = kind.startswith("*")
        assert isinstance(value, OnGpu) == is_tensor, name
        size = value.storage_offset() * value.itemsize if is_tensor else value
        assert not declared.aligned or size % ALIGNMENT == 0, f"{name} of {variant.name} is not aligned"
        assert kind != "i32" or (isinstance(value, int) and abs(value) < 2**31), name
        assert not is_tensor or kind == f"*{_TYPES[value.dtype]}", name
        assert not is_tensor or value.is_contiguous() or (not declared.contiguous and value.stride(-1) == 1), name
    assert min(grid) > 0
    assert max(grid[1:]) < 2**16

    with _disable_current_modes():
        plain = {name: _unwrap(value) for name, value in given.items()}
        _note([paper.kernel_step(variant, plain)])
        if not state.shapes_only:
            interpreted = interpret and not state.references and is_interpretable(variant)
            (interpret if interpreted else variant.reference)(*plain.values())


def is_interpretable(variant):
    """The interpreter has no bf16 arithmetic. Only the VAE's sources need it."""
    return variant.dtype != "bf16" or variant.operation not in VAE_OPERATIONS


_TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int32: "i32"}


class _Event:
    """It has arrived when it is asked for the second time."""

    def __init__(self, **options):
        self.answers = iter([False])

    def record(self, stream=None):
        self.clock = state.clock

    def elapsed_time(self, end):
        return 1000 * (end.clock - self.clock)

    def query(self):
        return next(self.answers, True)

    def synchronize(self):
        _wait("event")


class _Card:
    name, gcnArchName, major, minor, is_integrated = "Simulated gfx1151", "gfx1151", 11, 5, True
    total_memory = property(lambda self: _device_memory()[1])


def _device_memory(device=None):
    return (state.memory - state.allocated - state.paged, state.memory) if state.memory else (22 * GB, 24 * GB)


def _system_memory(real=psutil.virtual_memory):
    free, total = _device_memory()
    return real()._replace(total=total, available=free, free=free) if state.memory else real()


def _install_hip():
    import stand_in_hip

    state.hip = stand_in_hip.StandIn(_from_hip)
    ctypes.CDLL = state.hip.opener()
    torch._C._cuda_getCurrentRawStream = lambda device: stand_in_hip.STREAM


def _install_interpreter():
    interpreter = importlib.import_module("triton.runtime.interpreter")
    # Without `debug`, Triton tests each integer operation for overflow and then drops the answer.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    executor = interpreter.GridExecutor
    interpret = executor.__call__
    executor.__call__ = lambda *arguments: _from_triton(interpret, *arguments)


def install():
    """For the rest of this process, in every thread."""
    for name in ("torchvision", "torch._dynamo", "comfy_kitchen"):  # they must not take the device for real
        importlib.import_module(name)
    torch.Tensor.as_subclass = _as_subclass
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.version.hip, torch.version.cuda = "7.1.0", None
    card = _Card()
    answers = {
        **dict.fromkeys(("_lazy_init", "reset_peak_memory_stats", "empty_cache", "ipc_collect", "set_device")),
        **dict.fromkeys(("current_stream", "set_rng_state", "manual_seed_all")),
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), 0),
        **dict.fromkeys(("memory_reserved", "memory_allocated", "max_memory_allocated"), 0),
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_properties": card,
        "get_device_name": card.name,
        "get_device_capability": (11, 5),
        "memory_stats": collections.defaultdict(int),
        "get_allocator_backend": "native",
        "get_rng_state": torch.zeros(8, dtype=torch.uint8),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, _answer=answer, **kwargs: _answer)
    torch.cuda.synchronize, torch.cuda.Event = lambda *args: _wait("synchronize"), _Event
    torch.cuda.mem_get_info, psutil.virtual_memory = _device_memory, _system_memory
    real = torch.Generator
    torch.Generator = type("Generator", (real,), {"__new__": lambda cls, device="cpu": real()})
    time.perf_counter = lambda: state.clock

    _install_hip() if "SIMULATED_HIP" in os.environ else _install_interpreter()

    def start(thread, run=threading.Thread._bootstrap_inner):
        with Mode():
            run(thread)

    threading.Thread._bootstrap_inner = start
    Mode().__enter__()
