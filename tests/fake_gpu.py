"""A GPU that computes nothing, on which the trainer's CUDA branch runs without a card or a driver.

Its tensors are fake: they have a shape, a dtype and the device cuda:0, but no data. torch's own FakeTensorMode cannot
run a backward pass on CUDA without a driver, so these are meta tensors to torch's C++, and CUDA tensors to Python.
Only indices and counts keep their values, since the code branches on them. Any other value reads as 1.
"""

import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # registers the collectives for meta tensors
from torch import Tensor
from torch._guards import active_fake_mode
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten, _BASE = torch.ops.aten, torch._C.TensorBase
CUDA, _META, _CPU = torch.device("cuda", 0), torch.device("meta"), torch.device("cpu")
H100_BYTES = 81_559 << 20
_H100 = {"major": 9, "minor": 0, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
_CONTEXT_BYTES = 600 << 20  # what CUDA takes of a card before the first tensor
_HALF = (torch.bfloat16, torch.float16)
_WITHOUT_VALUES = (*_HALF, torch.float32)
_H100_PRIORITY = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_COPIES = {"_to_copy", "copy_", "_foreach_copy_"}
_TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_ONE_DTYPE = {"mm", "addmm", "addmm_", "bmm", "convolution", "index_add", "index_copy", "native_layer_norm"}


class Collective(NamedTuple):
    ranks: tuple[int, ...]
    name: str
    tensors: tuple[tuple[int, torch.dtype], ...]  # the size of each; of one row, if the ranks exchange unequal parts
    received: tuple[int, ...] = ()  # rows from each rank, in that case
    sent: tuple[int, ...] = ()

    def fits(self, rank: int, other: "Collective", other_rank: int) -> bool:
        """Whether the two calls are one collective. On real cards, ranks whose calls do not fit would hang."""
        if self[:3] != other[:3] or bool(self.sent) != bool(other.sent):
            return False
        here, there = self.ranks.index(rank), self.ranks.index(other_rank)
        return not self.sent or (self.sent[there], self.received[there]) == (other.received[here], other.sent[here])


def collectives_fit(of_first_rank: list[Collective], others: list[Collective], other_rank: int) -> bool:
    pairs = zip(of_first_rank, others, strict=False)
    return len(of_first_rank) == len(others) and all(first.fits(0, other, other_rank) for first, other in pairs)


class FakeGpu(TorchDispatchMode):
    """Raises where a card would, and records the memory, the kernels and the collectives."""

    def __init__(self, total_bytes: int) -> None:
        super().__init__()
        self.total_bytes, self.allocated, self.peak = total_bytes, 0, 0
        self.kernels: Counter[str] = Counter()
        self.collectives: list[Collective] = []
        self.reads = 0  # of the card's values by the host, each of which waits for the card
        self.is_in_kernel = False
        self._blocks: dict[int, SimpleNamespace] = {}
        self._addresses = itertools.count(1 << 40, 1 << 40)

    def reset(self) -> None:
        self.peak, self.kernels, self.collectives, self.reads = self.allocated, Counter(), [], 0

    def block(self, storage: torch.UntypedStorage) -> SimpleNamespace:
        """The allocation behind a storage, brought up to its size."""
        if (key := storage._cdata) not in self._blocks:
            self._blocks[key] = SimpleNamespace(size=0, values=None, address=next(self._addresses))
            weakref.finalize(storage, self._free, key)
        block, size = self._blocks[key], -(-storage.nbytes() // 512) * 512  # as the caching allocator rounds
        self.allocated, block.size = self.allocated + size - block.size, size
        self._reach(self.allocated)
        return block

    def _free(self, key: int) -> None:
        self.allocated -= self._blocks.pop(key).size

    def _reach(self, size: int) -> None:
        self.peak = max(self.peak, size)
        if size > self.total_bytes - _CONTEXT_BYTES:
            raise torch.OutOfMemoryError(f"The fake GPU would hold {size / 2**30:.1f} GiB.")

    def __torch_dispatch__(self, kernel: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = dict(options or {})
        if DTensor in types:
            return NotImplemented  # it comes back with the local shards
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        if options.get("device") and options["device"].type == "cuda":
            options["device"] = _META
        is_on_card = any(map(_is_on_card, tensors)) or options.get("device") == _META
        self.is_in_kernel = True
        try:
            if not is_on_card or active_fake_mode():  # DTensor finds a result's shape with fake tensors of its own
                return kernel(*arguments, **options)
            return self._run(kernel, tensors, arguments, options)
        finally:
            self.is_in_kernel = False

    def _run(self, kernel: Any, tensors: list[Tensor], arguments: Any, options: dict[str, Any]) -> Any:
        name = kernel.overloadpacket.__name__
        self.kernels[name] += 1
        _check(name, tensors)
        if kernel.namespace == "c10d":
            self._communicate(name, tensors, arguments)
            return kernel(*arguments, **options)
        is_known = all(self._has_values(tensor) for tensor in tensors)
        to_host = name == "_local_scalar_dense" or options.get("device") == _CPU
        if to_host or (name == "copy_" and not _is_on_card(arguments[0])):
            self.reads += 1
            return self._on_host(kernel, arguments, options)
        if torch.Tag.dynamic_output_shape in kernel.tags and (name != "index" or _has_mask(tensors)):
            self.reads += 1
            computed = self._on_host(kernel, arguments, options)
            result = tree_map_only(Tensor, lambda tensor: tensor.to(_META), computed)
        else:
            result = kernel(*arguments, **options)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and _is_on_card(leaf)]
        blocks = [self.block(output.untyped_storage()) for output in outputs]
        if name.endswith("attention_backward") or name == "_varlen_attn_backward":
            # Flash attention adds up the queries' gradient in float32, and has the keys' and values' per query head.
            self._reach(self.allocated + 8 * tensors[1].numel())
        if kernel.is_view:
            return result
        if is_known and outputs and not any(output.dtype in _WITHOUT_VALUES for output in outputs):
            values = tree_leaves(self._on_host(kernel, arguments, options))
            for output, block, value in zip(outputs, blocks, values, strict=True):
                block.values = block.values or torch.UntypedStorage(block.size)
                self._values(output).copy_(value.clone())
        else:
            for block in blocks:
                block.values = None
        return result

    def _has_values(self, tensor: Tensor) -> bool:
        return not _is_on_card(tensor) or self.block(tensor.untyped_storage()).values is not None

    def _values(self, tensor: Tensor) -> Tensor:
        if not _is_on_card(tensor):
            return tensor
        if not self._has_values(tensor):
            return torch.ones(tensor.shape, dtype=tensor.dtype)
        values = self.block(tensor.untyped_storage()).values
        return torch.empty(0, dtype=tensor.dtype).set_(values, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _on_host(self, kernel: Any, arguments: Any, options: dict[str, Any]) -> Any:
        arguments, options = tree_map_only(Tensor, self._values, (arguments, options))
        return kernel(*arguments, **options | ({"device": _CPU} if "device" in options else {}))

    def _communicate(self, name: str, tensors: list[Tensor], arguments: Any) -> None:
        """Other ranks are taken to hold what this one does."""
        boxed, *others = (argument for argument in arguments if isinstance(argument, torch.ScriptObject))
        group = dist.ProcessGroup.unbox(boxed)
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError(f"NCCL's {name} takes only contiguous tensors.")
        parts = [tuple(rows) for rows in arguments[3:5] if rows] if name == "alltoall_base_" else []
        sizes = tuple((tensor.shape[bool(parts) :].numel(), tensor.dtype) for tensor in tensors)
        self.collectives.append(Collective(tuple(dist.get_process_group_ranks(group)), name, sizes, *parts))
        if name == "allreduce_" and others[0].op() == int(dist.ReduceOp.SUM) and self._has_values(tensors[0]):
            self._values(tensors[0]).mul_(group.size())


def _is_on_card(tensor: Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and _BASE.is_meta.__get__(tensor)


def _has_mask(tensors: list[Tensor]) -> bool:
    return any(tensor.dtype == torch.bool for tensor in tensors[1:])


def _check(name: str, tensors: list[Tensor]) -> None:
    """What CUDA's kernels refuse, and the meta kernels let pass."""
    may_mix = name in _COPIES or (name in _TAKE_HOST_INDICES and _is_on_card(tensors[0]))
    if not may_mix and any(tensor.ndim and not _is_on_card(tensor) for tensor in tensors):
        raise RuntimeError(f"{name} has tensors on both the GPU and the CPU.")
    is_attention = "attention" in name or "varlen_attn" in name
    heads = [tensor for tensor in tensors if tensor.ndim > 2][:3] if is_attention else []
    dtypes = {tensor.dtype for tensor in heads or tensors if tensor.is_floating_point()}
    if (is_attention or name in _TAKE_ONE_DTYPE) and len(dtypes) > 1:
        raise RuntimeError(f"{name} has tensors of the dtypes {dtypes}.")
    if name == "_varlen_attn" and not (_suit_flash(*heads) and tensors[3].dtype == torch.int32):
        raise RuntimeError("Flash attention takes int32 bounds, and half-precision heads whose width 8 divides.")


def _suit_flash(*heads: Tensor) -> bool:
    return all(
        head.dtype in _HALF and head.shape[-1] % 8 == 0 and head.shape[-1] <= 256 and head.stride(-1) == 1
        for head in heads
    )


def _attention(query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Takes the first enabled kernel that suits the tensors, as torch does on a card."""
    given = dict(zip(("attn_mask", "dropout_p", "is_causal"), arguments, strict=False)) | options
    mask, causal, heads = given.get("attn_mask"), given.get("is_causal", False), (query, key, value)
    switches, width, is_half = torch.backends.cuda, query.shape[-1], query.dtype in _HALF
    usable = {
        SDPBackend.CUDNN_ATTENTION: switches.cudnn_sdp_enabled() and _suit_flash(*heads) and key.shape[-2] > 1,
        SDPBackend.FLASH_ATTENTION: switches.flash_sdp_enabled() and is_half and width <= 256 and mask is None,
        SDPBackend.EFFICIENT_ATTENTION: switches.mem_efficient_sdp_enabled()
        and query.shape[-3] == key.shape[-3]
        and width * query.dtype.itemsize % 16 == 0,
        SDPBackend.MATH: True,
    }
    chosen = next(filter(usable.get, map(SDPBackend, torch._C._get_sdp_priority_order())))
    if chosen == SDPBackend.CUDNN_ATTENTION:
        return aten._scaled_dot_product_cudnn_attention(*heads, mask, True, 0.0, causal)[0]
    if chosen == SDPBackend.FLASH_ATTENTION:
        return aten._scaled_dot_product_flash_attention(*heads, 0.0, causal)[0]
    if chosen == SDPBackend.EFFICIENT_ATTENTION:
        return aten._scaled_dot_product_efficient_attention(*heads, mask, True, 0.0, causal)[0]
    return aten._scaled_dot_product_attention_math(*heads, mask, 0.0, causal, enable_gqa=True)[0]


def _cuda_module(gpu: FakeGpu, cards: int) -> dict[str, Any]:
    """What replaces the functions of torch.cuda."""
    free_bytes = gpu.total_bytes - _CONTEXT_BYTES
    stream = mock.Mock(spec=["wait_stream", "wait_event", "record_event", "synchronize", "record", "wait", "query"])
    answers = {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        **dict.fromkeys(("_lazy_init", "set_device", "synchronize", "empty_cache", "manual_seed_all"), None),
        **dict.fromkeys(("Stream", "Event", "current_stream"), stream),
        "is_current_stream_capturing": False,
        "stream": nullcontext(),
        "current_device": 0,
        "device_count": cards,
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(total_memory=gpu.total_bytes, **_H100),
    }
    return {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()} | {
        "mem_get_info": lambda *_: (free_bytes - gpu.allocated, gpu.total_bytes),
        "memory_reserved": lambda *_: gpu.allocated,
        "memory_allocated": lambda *_: gpu.allocated,
    }


def _tensor_class(gpu: FakeGpu) -> dict[str, Any]:
    """What replaces the attributes of torch.Tensor."""

    def is_cuda(tensor: Tensor) -> bool:
        return not gpu.is_in_kernel and _is_on_card(tensor)

    def address(tensor: Tensor) -> int:
        if not _is_on_card(tensor):
            return _BASE.data_ptr(tensor)
        return gpu.block(tensor.untyped_storage()).address + tensor.storage_offset() * tensor.element_size()

    def set_data(tensor: Tensor, data: Tensor) -> None:
        if _is_on_card(tensor) == _is_on_card(data):
            return _BASE.data.__set__(tensor, data)
        is_weight = isinstance(tensor, torch.nn.Parameter)
        moved = torch.nn.Parameter(data, tensor.requires_grad) if is_weight else data.detach()
        vars(moved).update(vars(tensor))
        torch.utils.swap_tensors(tensor, moved)

    def wrapper(*arguments: Any, **options: Any) -> Tensor:
        on_card = options.get("device") == CUDA
        return _BASE._make_wrapper_subclass(*arguments, **options | ({"device": _META} if on_card else {}))

    return {
        "device": property(lambda tensor: CUDA if is_cuda(tensor) else _BASE.device.__get__(tensor)),
        "is_cuda": property(is_cuda),
        "is_meta": property(lambda tensor: not is_cuda(tensor) and _BASE.is_meta.__get__(tensor)),
        "data": property(_BASE.data.__get__, set_data),
        "data_ptr": address,
        "pin_memory": lambda tensor: tensor,
        "_make_wrapper_subclass": staticmethod(wrapper),
    }


@contextmanager
def fake_gpu(rank: int = 0, cards: int = 1, total_bytes: int = H100_BYTES) -> Iterator[FakeGpu]:
    """This process is one rank of a fake process group, whose collectives return at once."""
    gpu, resize = FakeGpu(total_bytes), torch.UntypedStorage.resize_

    def resized(storage: torch.UntypedStorage, size: int) -> None:
        """FSDP frees and restores the gathered weights in this way."""
        resize(storage, size)
        if storage.device == _META:
            gpu.block(storage)

    if dist.is_initialized():
        dist.destroy_process_group()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "excepthook", sys.excepthook))  # each group adds its rank to it
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=cards)
        stack.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        stack.enter_context(mock.patch.multiple(torch.cuda, **_cuda_module(gpu, cards)))
        stack.enter_context(mock.patch.multiple(Tensor, **_tensor_class(gpu)))
        stack.enter_context(mock.patch.object(torch.UntypedStorage, "resize_", resized))
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
        stack.enter_context(sdpa_kernel(_H100_PRIORITY, set_priority=True))
        # Or torch.tensor would move its result to the card by a way that no mode sees.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        yield stack.enter_context(gpu)
