"""A second device that holds real values, for machines without a GPU.

Like a GPU, it refuses operations that mix it with the host. It also refuses a tensor that another
stream may still be writing or has been allowed to reuse. It logs each copy, read-back and launch.
It is torch's Python PrivateUse1 backend, which must be set up before the first backward pass.
"""

import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

if torch.cuda.is_available():  # A second backend would take the GPU's place as torch's accelerator.
    pytest.skip("the simulated device is for machines without a GPU", allow_module_level=True)

aten = torch.ops.aten


@dataclass
class Event:
    kind: str  # up or down for a copy, and read where the host waits for a value or a size
    values: torch.Tensor | None = None
    overlaps: bool = False  # From pinned memory, without blocking.
    side_stream: bool = False


events: list[Event] = []
# The name of each torch operation that would start a kernel, Triton kernel, and copy to the device.
# An operation counts once, though a GPU takes several kernels for some, such as a sort.
launches: list[str] = []
_ALLOCATIONS = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty
_ALLOCATIONS += aten.new_empty_strided, aten.resize_, aten._local_scalar_dense
_thread = threading.local()


class Stream:
    def __init__(self, device=None):
        self.clock, self.has_waited_for = 0, {}

    def record_event(self):
        return self, self.clock

    def wait_event(self, event):
        self.has_waited_for[event[0]] = event[1]

    def wait_stream(self, other):
        self.wait_event(other.record_event())


DEFAULT_STREAM = Stream()


class Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a GPU."""

    Stream = Stream

    def current_stream(self, device=None):
        return getattr(_thread, "stream", DEFAULT_STREAM)

    @contextmanager
    def stream(self, stream):
        before, _thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            _thread.stream = before

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


module = Module()
backend_registration._setup_privateuseone_for_python_backend("sim", module)
DEVICE = torch.device("sim", 0)


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        tensor.held, memory, stream = held, held.untyped_storage(), module.current_stream()
        if not hasattr(memory, "made"):
            stream.clock += 1
            memory.made, memory.users = stream.record_event(), {stream}
        return tensor

    def __repr__(self):
        return f"SimTensor({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        self.held.untyped_storage().users.add(stream)

    def usable(self):
        memory, stream = self.held.untyped_storage(), module.current_stream()
        maker, clock = memory.made
        if maker is not stream:
            assert stream.has_waited_for.get(maker, -1) >= clock, "used before it is ready"
            assert maker is DEFAULT_STREAM or stream in memory.users, "its memory may be reused"
        return self.held

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "heddle":  # Our operators run their own code for other devices.
            return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if op is aten.copy_.default:
            return _copy(args[1], args[0], *args[2:], **kwargs)
        if _is_made_of_others(op):
            return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        leaves_device = kwargs.get("device", DEVICE).type == "cpu"
        if op is aten._to_copy.default and leaves_device:
            _log("down", args[0].held)
        _refuse_mixing(op, args, kwargs)
        if _waits_for_the_device(op, args, kwargs):
            _log("read")
        plain, options = tree_map_only(SimTensor, SimTensor.usable, (args, kwargs))
        out = op(*plain, **options | ({"device": "cpu"} if "device" in options else {}))
        if not leaves_device and _launches(op, (plain, options), out):
            launches.append(op.overloadpacket.__name__)
        if leaves_device or out is None:
            return out
        return return_and_correct_aliasing(op, args, kwargs, tree_map_only(torch.Tensor, cls, out))


def _is_made_of_others(op):
    keys = torch.DispatchKey.CompositeImplicitAutograd, torch.DispatchKey.CPU
    return list(map(op.has_kernel_for_dispatch_key, keys)) == [True, False]


def _launches(op, given, out):
    """Whether it writes any value. Views and allocations do not."""
    if op.overloadpacket in _ALLOCATIONS or torch.Tag.inplace_view in op.tags:
        return False
    given, made = ([t for t in tree_leaves(own) if torch.is_tensor(t)] for own in (given, out))
    if op._schema.is_mutable:
        return any(t.numel() for t in made or given)
    old = {t.untyped_storage().data_ptr() for t in given}
    return any(t.numel() and t.untyped_storage().data_ptr() not in old for t in made)


def _log(kind, values=None, overlaps=False):
    if values is None or values.numel():
        side = module.current_stream() is not DEFAULT_STREAM
        events.append(Event(kind, None if values is None else values.clone(), overlaps, side))


def _refuse_mixing(op, args, kwargs):
    for value in tree_leaves((args, kwargs)):
        if isinstance(value, torch.Tensor) and not isinstance(value, SimTensor) and value.dim():
            raise RuntimeError(f"{op} got tensors on both {DEVICE} and the host")


def _waits_for_the_device(op, args, kwargs):
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if op.overloadpacket is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags))


def _is_pinned(value):
    return torch.is_tensor(value) and value.is_cpu and hasattr(value.untyped_storage(), "pinned")


def _copy(source, target, non_blocking=False):
    up, down = not isinstance(source, SimTensor), not isinstance(target, SimTensor)
    values = source if up else source.usable()
    if up or down:
        _log("up" if up else "down", values, non_blocking and _is_pinned(values))
    if values.numel() and not down:
        launches.append("upload" if up else "copy_")
    (target if down else target.usable()).copy_(values)
    return target


def _create(op, *args, **kwargs):
    out = op(*args, **kwargs | {"device": "cpu"})
    if _launches(op, (), out):
        launches.append(op.overloadpacket.__name__)
    return SimTensor(out)


def _lstm_cell(inputs, hidden, cell, *biases):
    """torch gives an accelerator a fused cell, which the host lacks."""
    i, f, g, o = (inputs + hidden + sum(biases)).chunk(4, dim=1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, cell.detach()


_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copy, "PrivateUse1")
_library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
for _op in (
    *(aten.empty.memory_format, aten.empty_strided.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
):
    _library.impl(_op, partial(_create, _op), "PrivateUse1")


def attach(monkeypatch, free=10**12):
    """Make this the GPU that Heddle finds, with stand-ins for pinning."""
    from heddle.engine import devices

    def pinned(tensor):
        if not hasattr(tensor.untyped_storage(), "pinned"):
            tensor = tensor.clone()
            tensor.untyped_storage().pinned = True
        return tensor

    def empty(*args, pin_memory=False, real=torch.empty, **kwargs):
        return pinned(real(*args, **kwargs)) if pin_memory else real(*args, **kwargs)

    with torch.device("meta"):  # torch notes its constructors once, and must note the real one.
        torch.empty(0)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pinned)
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(devices, "find_gpu", lambda ranks: devices.Gpu(DEVICE, free, True))
    events.clear()
    launches.clear()


def use_triton(monkeypatch, floats=True):
    """Serve this device with `heddle.ops.cuda`, whose kernels then run in Triton's interpreter.

    Without `floats`, a kernel that takes float32 is counted but not run, which is far quicker.
    """
    from triton.runtime.interpreter import InterpretedFunction

    from heddle.ops import cuda, dispatch
    from heddle.ops.cuda import sampling

    def run(kernel, *args, real=InterpretedFunction.run, **options):
        # As on a GPU, a kernel may read pinned memory.
        _refuse_mixing(
            kernel.__name__, [a for a in tree_leaves(args) if not _is_pinned(a)], options
        )
        launches.append(kernel.__name__)
        args, options = tree_map_only(SimTensor, SimTensor.usable, (args, options))
        if floats or all(getattr(a, "dtype", None) != torch.float32 for a in tree_leaves(args)):
            real(kernel, *args, **options)

    def gpu_kernels(device, dtype):
        return cuda if device == DEVICE and dtype in dispatch.GPU_DTYPES else None

    real = dispatch.gpu_kernels
    for name, module in list(sys.modules.items()):
        if name.startswith("heddle.") and vars(module).get("gpu_kernels") is real:
            monkeypatch.setattr(module, "gpu_kernels", gpu_kernels)
    monkeypatch.setattr(
        "heddle.data.sampler.gpu_sampler", lambda device: sampling if device == DEVICE else None
    )
    monkeypatch.setattr(InterpretedFunction, "run", run)


@dataclass
class Count:
    launches: list[str]
    read_backs: int


def counted(function, *args):
    """What `function` returns, and what it asked of the device."""
    first_launch, first_event = len(launches), len(events)
    result = function(*args)
    return result, Count(launches[first_launch:], sum(e.kind != "up" for e in events[first_event:]))
