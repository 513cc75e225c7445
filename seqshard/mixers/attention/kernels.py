"""Attention on one rank, within each document or along each path of a tree, on the fastest kernel that can serve it.

`choose_kernel` picks one for a layer and a device, and `plan_calls` groups a batch's documents into its calls.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.errors import UnsupportedModelError
from seqshard.mixers.attention import flash_attn
from seqshard.mixers.attention.block_plan import plan_block_levels
from seqshard.mixers.attention.blockwise import blockwise_attention
from seqshard.mixers.attention.flash_attn import GENERATIONS, FlashAttn, flash_attention
from seqshard.mixers.attention.fused_sdpa import KERNELS, Call, fused_attention
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.attention.tree_calls import TreeCall, as_tree_calls, plan_tree_calls, tree_attention
from seqshard.mixers.attention.tree_plan import plan_levels
from seqshard.notices import say_once
from seqshard.parallel.layout import Spans
from seqshard.parallel.precision import HALF_DTYPES, accumulator_dtype

ALIGNMENT = 8
"""Fused kernels read this many values at a time."""
CUDNN_WORK = 2**41
"""cuDNN compiles a plan for each shape. This much work should repay that: 23,000 tokens of 32 heads of 128."""
CUDNN_KEYS = 128
"""Without a mask, its backward can give NaN if the keys do not fill their last tile of this many."""
# Before this version it is wrong at lengths that are no multiple of 128, and torch does not prefer it either.
_OLDEST_CUDNN = 91501
_HOPPER, _BLACKWELL = 9, (10, 11)
_CUDNN_IS_FASTEST_ON = (9, 10)
MOST_DOCUMENTS = 2048
"""In a varlen call. Each takes one of the launch grid's 65,535 rows, and 128 more rows of backward's workspace."""
# The efficient kernel's workspace has the longest document's size for each.
_MOST_PADDED_TOKENS = 2**16
EFFICIENT_KEYS = 2**21 - 128
"""With more, its backward's 16-bit count of key blocks wraps, and one thread block does a whole head."""
_NOTICES: dict[tuple[object, ...], str] = {}


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring, repeats: int = 1) -> Tensor:
    """All tensors are [tokens, heads, dim]. KV heads may be fewer, and value heads of another size.

    The layer makes `repeats` calls of this shape, which share the cost of compiling a kernel for it.
    """
    if scoring.window is not None and scoring.window >= spans.longest_keys:
        scoring = replace(scoring, window=None)
    if scoring.blocks and not spans.blocks:
        scoring = replace(scoring, blocks=None)
    workload = Workload.of(query, value, spans.longest_keys if spans.branches else spans.longest)
    kernel = choose_kernel(workload, scoring)
    if query.device.type != "cpu":
        say_once(_notice(kernel, workload, scoring))
    if kernel == "blockwise":
        return blockwise_attention(query, key, value, spans, scoring)

    value_dim = value.shape[2]
    query, key, value = map(_aligned, (query, key, value))
    width = repeats * query.shape[1] * workload.dim
    gathers = spans.branches or scoring.blocks
    kind = (kernel, scoring.kernel, scoring.causal, width, scoring.window if gathers else None, scoring.blocks)
    if kind not in spans.calls:
        spans.calls[kind] = (_plan_tree if gathers else plan_calls)(kernel, spans, scoring, width)
    if gathers:
        by_name = {"flash": FlashAttn(GENERATIONS[kernel])} if kernel in GENERATIONS else KERNELS
        # A prefix's gradient has a term from each branch. A block's mostly has two, which round alike in any dtype.
        dtype = accumulator_dtype(query.dtype) if spans.branches else query.dtype
        output = tree_attention(query, key, value, spans.calls[kind], scoring, by_name, dtype)
    else:
        run = partial(flash_attention, GENERATIONS[kernel]) if kernel in GENERATIONS else fused_attention
        output = run(query, key, value, spans.calls[kind], scoring)
    return output if output.shape[2] == value_dim else output[..., :value_dim]


@dataclass(frozen=True)
class Workload:
    """The device, dtype and sizes that the choice of a kernel depends on."""

    device_type: str
    dtype: torch.dtype
    dim: int
    """The larger of a key's and a value's head size."""
    capability: tuple[int, int] = (0, 0)
    rocm: bool = False
    deterministic: bool = False
    has_cudnn: bool = False
    """For this dtype and these head sizes."""
    installed: Mapping[int, frozenset[str]] = field(default_factory=dict, hash=False)
    """flash-attn's generations, with what each one's build leaves out."""
    has_efficient_dropout: bool = torch.__version__ >= "2.14"
    longest: int = 0
    """The most queries of one document."""

    @classmethod
    def of(cls, query: Tensor, value: Tensor, longest: int = 0) -> "Workload":
        device, dims = query.device, (aligned(query.shape[2]), aligned(value.shape[2]))
        if device.type != "cuda":
            return cls(device.type, query.dtype, max(dims))
        deterministic = torch.are_deterministic_algorithms_enabled()
        may_use_cudnn = not deterministic and torch.backends.cuda.cudnn_sdp_enabled()
        return cls(
            "cuda",
            query.dtype,
            max(dims),
            capability=torch.cuda.get_device_capability(device),
            rocm=bool(torch.version.hip),
            deterministic=deterministic,
            has_cudnn=may_use_cudnn and _cudnn_takes(device, query.dtype, *dims),
            installed=flash_attn.installed_generations(),
            longest=longest,
        )

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} heads of size {self.dim}"


def aligned(dim: int) -> int:
    return -(-dim // ALIGNMENT) * ALIGNMENT


def _aligned(states: Tensor) -> Tensor:
    """Each head is dense and starts on a multiple of 8 values, which a slice of a fused projection may not."""
    if padding := aligned(states.shape[2]) - states.shape[2]:
        states = F.pad(states, (0, padding))
    if states.stride(2) != 1 or any(step % ALIGNMENT for step in (*states.stride()[:2], states.storage_offset())):
        return states.clone(memory_format=torch.contiguous_format)
    return states


@cache
def _cudnn_takes(device: torch.device, dtype: torch.dtype, dim: int, value_dim: int) -> bool:
    """The head sizes vary with the GPU and with both libraries' versions, so torch is asked, as for a backward."""
    if torch.version.hip or (torch.backends.cudnn.version() or 0) < _OLDEST_CUDNN:
        return False
    with torch.inference_mode(False), torch.enable_grad():
        query, value = (
            torch.empty(1, 1, CUDNN_KEYS, size, device=device, dtype=dtype, requires_grad=True)
            for size in (dim, value_dim)
        )
        cuda = torch.backends.cuda
        return cuda.can_use_cudnn_attention(cuda.SDPAParams(query, query, value, None, 0.0, True, False))


def choose_kernel(workload: Workload, scoring: Scoring) -> str:
    """The fastest that has all that the layer needs, or the one that it names. `cudnn` shares a batch with `flash`."""
    if scoring.kernel == "auto":
        return next(name for name in _fastest_first(workload) if not obstacle(name, workload, scoring))
    if reason := obstacle(scoring.kernel, workload, scoring):
        best = choose_kernel(workload, replace(scoring, kernel="auto"))
        raise UnsupportedModelError(
            f"attention_kernel is {scoring.kernel}, which {reason}. Leave attention_kernel out, and this layer "
            f"({workload}) takes {best}."
        )
    return scoring.kernel


def _fastest_first(workload: Workload) -> list[str]:
    # Each generation of flash-attn is slower than the one made for the device. On Hopper, 4 also has to compile.
    cudnn = ["cudnn"] if workload.capability[0] in _CUDNN_IS_FASTEST_ON else []
    # On NVIDIA's GPUs these two are one kernel, and the package adds only soft caps. On AMD's it has a faster one.
    second = ["flash_attn_2", "flash"] if workload.rocm else ["flash", "flash_attn_2"]
    return ["flash_attn_3", "flash_attn_4", *cudnn, *second, "efficient", "cpu", "blockwise"]


def obstacle(name: str, workload: Workload, scoring: Scoring) -> str | None:
    """Why this kernel cannot serve the layer, forward and backward. It follows the kernel's name in a sentence."""
    return next((reason for applies, reason in _obstacles(name, workload, scoring) if applies), None)


def _obstacles(name: str, workload: Workload, scoring: Scoring) -> Iterator[tuple[object, str]]:
    """Each limit of the kernel, after whether it applies to this layer."""
    if name == "blockwise":
        return
    yield scoring.softcap and scoring.has_holes, "has no soft cap together with holes in attention_mask"
    if name == "cpu":
        yield workload.device_type != "cpu", "runs only on a CPU"
        yield scoring.dropout, "has no dropout"
    else:
        yield workload.device_type != "cuda", "needs an NVIDIA or AMD GPU"
    if name == "efficient":
        yield workload.dtype == torch.float64, "has no float64"
        yield workload.dtype == torch.bfloat16 and workload.capability < (8, 0), "has no bfloat16 before Ampere"
        yield workload.rocm and workload.dim > 256, "takes heads up to size 256 on ROCm"
        yield (
            scoring.dropout and not workload.has_efficient_dropout,
            "has wrong gradients with dropout before torch 2.14",
        )
        yield workload.longest > EFFICIENT_KEYS, f"takes up to {EFFICIENT_KEYS:,} queries of a document"
    elif name != "cpu":
        yield workload.capability < (8, 0), "needs an Ampere GPU or a later one"
        yield workload.dtype not in HALF_DTYPES, "needs bfloat16 or float16"
        yield workload.dim > 256, "takes heads up to size 256"
    if name in GENERATIONS:
        yield from _flash_attn_obstacles(GENERATIONS[name], workload, scoring)
        return
    yield scoring.softcap, "has no soft cap"
    yield scoring.window and name != "flash", "has no sliding window"
    if name in ("flash", "cudnn"):
        too_wide = workload.dim > 192 and (workload.dim <= 224 or scoring.dropout)
        yield too_wide and _has_little_shared_memory(workload), "has no backward for such heads on this GPU"
    if name == "cudnn":
        yield scoring.dropout, "rounds the dropout rate"
        yield workload.deterministic, "is not deterministic"
        yield not workload.has_cudnn, "is turned off, older than 9.15.1, or without a backward for such heads"


def _flash_attn_obstacles(generation: int, workload: Workload, scoring: Scoring) -> Iterator[tuple[object, str]]:
    """Beyond those that all flash kernels have."""
    yield generation not in workload.installed, "is not installed, or too old"
    lacking = sorted(workload.installed[generation] & _build_features(workload, scoring))
    yield lacking, f"was built without {' and '.join(lacking)}"
    yield scoring.sinks is not None and generation != 4, "has no sinks"
    if generation == 2:
        yield scoring.softcap and scoring.dropout, "has no soft cap with dropout"
        # One of its two backends there drops the soft cap without a word, and the other lacks windows.
        yield workload.rocm and (scoring.softcap or scoring.window), "has no soft cap or sliding window on ROCm"
        too_wide = scoring.dropout and workload.dim > 192 and _has_little_shared_memory(workload)
        yield too_wide, "has no backward with dropout for such heads on this GPU"
        return
    yield scoring.dropout, "has no dropout"
    majors = (_HOPPER,) if generation == 3 else (_HOPPER, *_BLACKWELL)
    yield workload.rocm or workload.capability[0] not in majors, "is not made for this GPU"
    yield workload.deterministic and (generation == 4 or workload.dim > 192), "is not deterministic for such heads"
    # Its backward takes larger heads only in some sizes, and not with every grouping or mask.
    yield generation == 4 and workload.dim > 128, "takes heads up to size 128"


def _has_little_shared_memory(workload: Workload) -> bool:
    """Too little for some of FlashAttention-2's backward kernels, at head sizes over 192."""
    return not workload.rocm and workload.capability != (8, 0) and workload.capability[0] not in (_HOPPER, *_BLACKWELL)


def _build_features(workload: Workload, scoring: Scoring) -> set[str]:
    """Named as in the `FLASH_ATTENTION_DISABLE_*` switches of 3's build."""
    size = next(size for size in (64, 96, 128, 192, 256) if size >= workload.dim)
    optional = {"LOCAL": scoring.window, "SOFTCAP": scoring.softcap, "FP16": workload.dtype == torch.float16}
    return {"BACKWARD", "VARLEN", f"HDIM{size}", *(name for name, needed in optional.items() if needed)}


def plan_calls(kernel: str, spans: Spans, scoring: Scoring, width: int) -> list[Call]:
    """flash-attn's packages get the calls of `flash`. `width` is heads × head size, of all the layer's calls alike."""
    count = len(spans.lengths)
    if kernel in ("cpu", "efficient"):
        edges = list(range(count + 1)) if kernel == "cpu" else _efficient_edges(spans)
        runs = [(kernel, first, stop) for first, stop in pairwise(edges)]
    else:
        long = _long_documents(spans, scoring, width) if kernel == "cudnn" else set()
        edges = sorted({*range(0, count, MOST_DOCUMENTS), count, *long, *(index + 1 for index in long)})
        runs = [("cudnn" if first in long else "flash", first, stop) for first, stop in pairwise(edges)]

    calls, offsets, device = [], spans.host_offsets.tolist(), spans.offsets.device
    key_lengths = spans.key_lengths
    key_offsets = list(accumulate(key_lengths, initial=0)) if key_lengths else offsets
    for name, first, stop in runs:
        queries, past_keys = slice(offsets[first], offsets[stop]), 0 if first else spans.past_keys
        keys = slice(key_offsets[first] + spans.past_keys, key_offsets[stop] + spans.past_keys)
        if name == "flash" or stop - first > 1:
            if len(runs) == 1:
                documents = replace(spans)  # a copy, as `spans` will hold the calls
            elif key_lengths:
                documents = Spans.with_keys(spans.lengths[first:stop], key_lengths[first:stop], device)
            else:
                documents = Spans.of(spans.lengths[first:stop], device, past_keys)
            calls.append(Call(name, queries, slice(keys.start - past_keys, keys.stop), scoring.causal, documents))
        elif scoring.causal:  # the others' causal mask starts at the first key
            calls += _unmasked_calls(name, queries, slice(keys.start - past_keys, keys.start), device)
            calls.append(Call(name, queries, keys, causal=True))
        else:
            calls += _unmasked_calls(name, queries, keys, device)
    return calls


def _unmasked_calls(kernel: str, queries: slice, keys: slice, device: torch.device) -> list[Call]:
    """Of one document. cuDNN takes the keys that fill their tiles, and leaves the few others to flash."""
    calls, count = [], keys.stop - keys.start
    if rest := count % CUDNN_KEYS if kernel == "cudnn" else 0:
        document = Spans.with_keys([queries.stop - queries.start], [rest], device)
        calls.append(Call("flash", queries, slice(keys.start, keys.start + rest), False, document))
    cuts = [*range(keys.start + rest, keys.stop, EFFICIENT_KEYS if kernel == "efficient" else count or 1), keys.stop]
    return calls + [Call(kernel, queries, slice(*pair), causal=False) for pair in pairwise(cuts)]


def _plan_tree(kernel: str, spans: Spans, scoring: Scoring, width: int) -> list[TreeCall]:
    """Of a tree, or of documents with blocks, or both."""

    def plan(documents: Spans, causal: bool) -> list[Call]:
        return plan_calls(kernel, documents, replace(scoring, causal=causal), width)

    if spans.branches:
        calls = plan_tree_calls(spans, plan_levels(spans, scoring.window), plan)
    else:
        calls = as_tree_calls(plan(spans, True), spans.offsets.device)
    more = plan_tree_calls(spans, plan_block_levels(spans, scoring), plan)
    return [*calls, *(one._replace(is_within_block=True) for one in more)]


def _long_documents(spans: Spans, scoring: Scoring, width: int) -> set[int]:
    """Those that cuDNN can take, and that repay its plans unless the user has asked for it."""
    lengths = spans.host_offsets.diff().long()
    leads = torch.zeros_like(lengths)
    leads[0] = spans.past_keys
    unmasked_keys = leads if scoring.causal else lengths.new_tensor(spans.key_lengths or spans.lengths)
    doubled_scores = lengths * (unmasked_keys * 2 + lengths * scoring.causal)
    fits = (lengths >= CUDNN_KEYS) & ((unmasked_keys >= CUDNN_KEYS) | scoring.causal)
    pays = doubled_scores >= (CUDNN_WORK // width if scoring.kernel == "auto" else 0)
    return set((fits & pays).nonzero()[:, 0].tolist())


def _efficient_edges(spans: Spans) -> list[int]:
    """Short neighbours share a varlen call, for as long as padding them to one length stays small."""
    edges, longest = [0], 0
    for index, length in enumerate(map(max, spans.lengths, spans.key_lengths or spans.lengths)):
        count, longest = index + 1 - edges[-1], max(longest, length)
        too_large = count > MOST_DOCUMENTS or count * longest > _MOST_PADDED_TOKENS
        if count > 1 and (too_large or torch.version.hip or (index == 1 and spans.past_keys)):
            edges.append(index)
            longest = length
    return [*edges, len(spans.lengths)]


def _notice(kernel: str, workload: Workload, scoring: Scoring) -> str:
    """`describe` goes through all the kernels again, so it runs once for each kind of layer."""
    features = map(bool, (scoring.window, scoring.softcap, scoring.dropout, scoring.has_holes))
    kind = (kernel, scoring.kernel, replace(workload, longest=0), scoring.sinks is None, *features)
    if kind not in _NOTICES:
        _NOTICES[kind] = describe(kernel, workload, scoring)
    return _NOTICES[kind]


def describe(kernel: str, workload: Workload, scoring: Scoring) -> str:
    """For the user, with what would make a slow choice fast."""
    subject = f"Attention on {workload}{' with a sliding window' if scoring.window else ''}"
    if scoring.kernel != "auto":
        rest = ", and on flash for what it cannot take" if kernel == "cudnn" else ""
        return f"{subject} runs on {kernel}{rest}."
    if kernel == "blockwise":
        reasons = (f"{name} {obstacle(name, workload, scoring)}" for name in ("flash", "efficient"))
        text = f"{subject} runs on blockwise, in plain torch and many times slower: {', and '.join(reasons)}."
    elif kernel == "efficient":
        text = f"{subject} runs on efficient, which is slower than flash. That {obstacle('flash', workload, scoring)}."
    elif kernel == "cudnn":
        text = f"{subject} runs on cudnn for long documents, and on flash for the others."
    else:
        text = f"{subject} runs on {kernel}."
    everything = replace(workload, installed=dict.fromkeys(GENERATIONS.values(), frozenset()))
    if (best := choose_kernel(everything, scoring)) != kernel:
        text += f" For more speed, install flash-attn {GENERATIONS[best]}."
    return text
