"""Makes a process take its CUDA branches, on any build of torch and without a GPU.

A fake CUDA tensor is a CPU tensor whose storage carries a label. So values are real, gloo carries the collectives, and
a whole script runs. Every operation is watched for tensors of two devices, and for a wait of the host inside the
micro-batch and decoding loops. A graph replays the operations that it captured, on the same memory and with the same
numbers from Python. Flash attention is the emulator, and each Triton launch is checked and left to plain torch.
"""

import contextlib
import functools
import json
import os
import sys
import threading
import types
from pathlib import Path

import emulator
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_FACTORIES = "tensor as_tensor empty empty_strided zeros ones full eye arange linspace rand randn randint randperm"
_LIKE = "empty_like zeros_like ones_like full_like"
_READ_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount", "equal"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_true_device, _true_to = torch._C.TensorBase.device.__get__, Tensor.to


class _Thread(threading.local):
    below = False  # inside a kernel, where all is on the CPU
    loops = 0
    graph = stream = None


now = _Thread()
seen = {"mixed": set(), "waits": set(), "collectives": [], "launches": set(), "replays": 0}


def _storage(tensor):
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()


def place(tensor):
    """Either "cuda", "cpu" or "pinned". None for what torch's C++ made, and would have made beside its inputs."""
    return getattr(_storage(tensor), "place", None)


def _put(result, where):
    for tensor in _tensors(result):
        _storage(tensor).place = where
    return result


def _tensors(value):
    if isinstance(value, Tensor):
        return [value] if _true_device(value) == CPU else []
    return [tensor for item in value for tensor in _tensors(item)] if isinstance(value, list | tuple) else []


def _caller():
    frame = sys._getframe()
    while frame.f_back and ("/torch/" in frame.f_code.co_filename or frame.f_code.co_filename == __file__):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}"


def _note(kind, what):
    seen[kind].add(f"{what} in {_caller()}")


def _wait(what):
    if now.graph is not None:
        raise RuntimeError(f"{what} in {_caller()} is not permitted while a stream is capturing")
    if now.loops:
        _note("waits", what)


@contextlib.contextmanager
def _below():
    outer, now.below = now.below, True
    try:
        with torch.utils._python_dispatch._disable_current_modes():
            yield
    finally:
        now.below = outer


def _check(name, given, named, tensors):
    """Of an operation with a tensor on the device."""
    on_host = [tensor for tensor in tensors if place(tensor) in ("cpu", "pinned")]
    if name == "copy_":
        if on_host and not (place(on_host[0]) == "pinned" and given[2:] and given[2]):
            _wait("a copy")
    elif name.startswith("index") and isinstance(given[1], list | tuple) and place(given[0]) == "cuda":
        if any(index.dtype == torch.bool for index in _tensors(given[1])):
            if not (name.startswith("index_put") and given[2].dim() == 0):  # which is a masked_fill
                _wait("a mask")
        elif on_host:  # CUDA takes an index or a number from the host, by way of a copy
            _wait("an index from the host")
    elif any(tensor.dim() for tensor in on_host):
        _note("mixed", name)
    if name in _READ_BACK or (name == "repeat_interleave" and named.get("output_size") is None):
        _wait(name)


def _group(function, given):
    """The ranks of a collective."""
    if function.namespace == "c10d":
        group = dist.ProcessGroup.unbox(next(x for x in given if isinstance(x, torch.ScriptObject)))
    elif function.namespace == "_c10d_functional" and given[1:]:
        group = dist.distributed_c10d._resolve_process_group(given[-1]) if isinstance(given[-1], str) else given[-1]
    else:
        return None
    return dist.get_process_group_ranks(group)


@functools.cache
def _is_made_of_others(function):
    return function.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), _COMPOSITE)


class _Watch(TorchDispatchMode):
    def __torch_dispatch__(self, function, kinds, given=(), named=None):
        if DTensor in kinds:
            return NotImplemented
        name, named = function._opname, named or {}
        if not now.below and _is_made_of_others(function):  # inference mode hands these over whole
            with self:
                return function._op_dk(_COMPOSITE, *given, **named)
        if name == "lift_fresh":
            return given[0] if place(given[0]) else _put(given[0], "cpu")
        if function.is_view or now.below:
            return function(*given, **named)
        tensors = _tensors([given, list(named.values())])
        places = set(map(place, tensors))
        if "cuda" in places:
            _check(name, given, named, tensors)
        if threading.current_thread() is threading.main_thread() and (ranks := _group(function, given)):
            size = None if "alltoall" in name or "cuda" not in places else max(tensor.nbytes for tensor in tensors)
            seen["collectives"].append([ranks, name, size, bool(now.loops)])
        run = functools.partial(_CUDA_ONLY.get(function, function), *given, **named)
        now.below = True
        try:
            result = run()
        finally:
            now.below = False
        if now.graph is not None:
            now.graph.append((run, result))
        where = "cuda" if "cuda" in places else "cpu" if any(place(t) and t.dim() for t in tensors) else None
        _put([tensor for tensor in _tensors(result) if not place(tensor)], where)
        return result


_CUDA_ONLY = {
    torch.ops.aten.mm.dtype: lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
    torch.ops.aten.histc.default: lambda x, *rest: x.float().histc(*rest).to(x.dtype),
}


class _Graph(list):
    def replay(self):
        seen["replays"] += 1
        with _below(), torch.inference_mode():
            for run, result in self:
                for old, new in zip(_tensors(result), _tensors(run()), strict=True):
                    old.copy_(new)


@contextlib.contextmanager
def _capture(graph, **_):
    now.graph = graph
    try:
        yield
    finally:
        now.graph = None


def _kind(device):
    return "cuda" if isinstance(device, int) else torch.device(device).type


def _making(make, follows=False, from_python=False):
    """A function that takes `device=`. Without it, its result `follows` its first input, or else is on the host."""

    @functools.wraps(make)
    def made(*given, device=None, **named):
        kind = None if device is None else _kind(device)
        if now.below or kind == "meta" or (follows and not kind):
            return make(*given, **named, **{} if device is None else {"device": device})
        pinned, source = named.pop("pin_memory", False), given[0] if given else None
        if make.__name__ == "as_tensor" and isinstance(source, Tensor):
            return source.to(device, named.get("dtype"))
        if from_python and kind == "cuda":
            _wait("a copy")
        return _put(make(*given, **named, **{"device": CPU} if kind else {}), "pinned" if pinned else kind or "cpu")

    return made


def _to(tensor, *given, **named):
    if now.below:
        return _true_to(tensor, *given, **named)
    copy, target = named.pop("copy", False), given[0] if given and isinstance(given[0], Tensor) else None
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*given, **named)
    kind = (target.device if target is not None else device or tensor.device).type
    options = {"dtype": dtype, "copy": copy or kind != tensor.device.type}
    result = _true_to(tensor, "cpu" if kind == "cuda" else kind, **options)
    if kind == tensor.device.type:
        return result
    if not (non_blocking and (kind == "cpu" or place(tensor) == "pinned")):
        _wait("a copy")
    if result.requires_grad:
        back = place(tensor)
        result.register_hook(lambda grad: _put(grad.clone(), back))
    return _put(result, "pinned" if non_blocking and kind == "cpu" else kind)


def _reading(read):
    def wrapped(tensor, *given, **named):
        if tensor.is_cuda:
            _wait(read.__name__)
            if read.__name__ == "numpy":
                _note("mixed", "numpy")
        with _below():
            return read(tensor, *given, **named)

    return wrapped


def _kernel(function):
    """It takes only tensors on the device, and gives such."""

    def launch(*given, **named):
        if not all(place(tensor) in ("cuda", None) for tensor in _tensors([given, list(named.values())])):
            _note("mixed", function.__name__)
        seen["launches"].add(function.__name__)
        with _below():
            return _put(function(*given, **named), "cuda")

    return launch


class Stream(torch.cpu.Stream):
    has_work = False  # unless a test says so

    def record_event(self, *_):
        return torch.cpu.Event()

    def query(self):
        return not self.has_work

    def synchronize(self):
        _wait("synchronize")


DEFAULT_STREAM = Stream()


@contextlib.contextmanager
def _on(stream):
    outer, now.stream = now.stream, stream
    try:
        yield
    finally:
        now.stream = outer


def _fake_torch(capability):
    properties = types.SimpleNamespace(total_memory=2**33, name="a fake GPU", major=capability[0], minor=capability[1])
    answers = dict(is_available=True, is_initialized=True, device_count=8, current_device=0)
    answers |= dict(get_device_capability=capability, get_device_name=properties.name, get_device_properties=properties)
    answers |= dict(mem_get_info=(2**33, 2**33), max_memory_allocated=2**20, memory_allocated=2**20, memory_reserved=0)
    answers |= dict.fromkeys("set_device set_stream set_sync_debug_mode graph_pool_handle _lazy_init".split())  # noqa: SIM905
    answers |= dict(is_current_stream_capturing=False, is_bf16_supported=True, empty_cache=None)
    vars(torch.cuda).update({name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()})
    vars(torch.cuda).update(Stream=Stream, Event=torch.cpu.Event, stream=_on, CUDAGraph=_Graph)
    torch.cuda.current_stream = lambda *_, **__: now.stream or DEFAULT_STREAM
    torch.cuda.nccl.version, torch.accelerator.current_accelerator = lambda: (0, 0, 0), lambda *_, **__: None
    vars(torch.cuda).update(graph=_capture, synchronize=lambda *_: _wait("synchronize"))

    torch.distributed.fsdp._fully_shard._fsdp_collectives.record_grad_output_stream = lambda *_: None  # in torch 2.16

    def device(tensor):
        true = _true_device(tensor)
        return CUDA if true == CPU and not now.below and place(tensor) == "cuda" else true

    Tensor.device, Tensor.to = property(device), _to
    Tensor.is_cuda, Tensor.is_cpu = (property(lambda t, d=d: t.device == d) for d in (CUDA, CPU))
    Tensor.cpu, Tensor.cuda = (functools.partialmethod(_to, d) for d in (CPU, CUDA))
    Tensor.pin_memory, Tensor.is_pinned = lambda t: _put(t.clone(), "pinned"), lambda t: place(t) == "pinned"
    Tensor.tolist, Tensor.numpy, Tensor.record_stream = _reading(Tensor.tolist), _reading(Tensor.numpy), lambda *_: None
    constructors = torch.utils._device._device_constructors()  # which `with torch.device("meta")` must still know
    for name in _FACTORIES.split():
        constructors.add(getattr(torch, name))
        setattr(torch, name, _making(getattr(torch, name), from_python="tensor" in name))
    for owner, names in ((torch, _LIKE), (Tensor, "new_empty new_zeros new_ones new_full")):
        for name in names.split():
            setattr(owner, name, _making(getattr(owner, name), follows=True))

    def join(backend, real=dist.init_process_group, **named):
        assert backend == "cpu:gloo,cuda:nccl"
        real("gloo", **named)

    def run(thread, real=threading.Thread.run):
        with _Watch():
            real(thread)

    dist.init_process_group, threading.Thread.run = join, run


def _fake_triton():
    import triton

    from common.kernels import gpu, reference

    def launched(kernel, *given, grid, warmup, **named):
        assert min(grid) > 0, f"{kernel.__name__} is launched on an empty grid"
        _kernel(functools.wraps(kernel.fn)(lambda *_: None))(*given)

    def by_reference(ours, plain, *given):
        ours(*given)
        return plain(*given)

    triton.runtime.JITFunction.run = launched
    for name, value in list(vars(gpu).items()):
        if isinstance(value, types.FunctionType) and hasattr(reference, name):
            setattr(gpu, name, functools.partial(by_reference, value, getattr(reference, name)))


def _mark_the_loops():
    from common.model import Model
    from common.rollouts.sampling.builtin.forward import Bursts

    @contextlib.contextmanager
    def loop():
        now.loops += 1
        try:
            yield
        finally:
            now.loops -= 1

    def packs(*given, real=Model.packs, **named):
        with contextlib.ExitStack() as stack:  # from the first pack until the loop ends
            for pack in real(*given, **named):
                stack.enter_context(loop())
                yield pack

    Model.packs = packs
    Bursts.launch = loop()(Bursts.launch)


_stack = contextlib.ExitStack()


def install(report, capability=(9, 0), flash_attn=()):
    """For the rest of this process. `report`-RANK.json gets what was `seen`."""
    import common.run

    _stack.enter_context(emulator.emulated(flash_attn, _kernel))
    _fake_triton()
    _fake_torch(capability)
    _mark_the_loops()

    def finish(*given, real=common.run.Run.finish):
        real(*given)
        Path(f"{report}-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(seen, default=sorted))

    common.run.Run.finish = finish
    _stack.enter_context(_Watch())
