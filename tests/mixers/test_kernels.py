"""The attention kernel that is chosen for each GPU generation, installed package, layer and batch."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from seqshard import UnsupportedModelError
from seqshard.mixers.attention.exchange_plan import ExchangePlan
from seqshard.mixers.attention.flash_attn import GENERATIONS
from seqshard.mixers.attention.kernels import CUDNN_WORK, Workload, attend, choose_kernel, describe, plan_calls
from seqshard.mixers.attention.options import Scoring
from seqshard.parallel.layout import Spans
from seqshard.parallel.mesh import Mesh
from tests.parallel.common import layout_of

GPUS = {
    "T4": {"capability": (7, 5), "dtype": torch.float16},
    "A100": {"capability": (8, 0), "has_cudnn": True},
    "L40S": {"capability": (8, 9), "has_cudnn": True},
    "H100": {"capability": (9, 0), "has_cudnn": True},
    "B200": {"capability": (10, 0), "has_cudnn": True},
    "RTX5090": {"capability": (12, 0), "has_cudnn": True},
    "MI300": {"capability": (9, 4), "rocm": True},
}
# The documents' lengths, and how many keys come before the first query.
BATCHES = {
    "short": ([2_000] * 50, 0),
    "long": ([900_000], 0),
    "mixed": ([900_000] + [1_000] * 100, 0),
    "inside": ([300_000, 7], 640_000),
}
SINKS = torch.zeros(4)


def workload_of(gpu, installed="", **changes):
    generations = {int(digit): frozenset() for digit in installed.strip("-")}
    return replace(
        Workload("cuda", torch.bfloat16, 128, installed=generations, has_efficient_dropout=True), **GPUS[gpu] | changes
    )


def kernels(workload, scoring, lengths, past_keys=0, heads=32):
    """Of the calls, in their order."""
    kernel = choose_kernel(workload, scoring)
    if kernel in GENERATIONS or kernel == "blockwise":
        return kernel
    calls = plan_calls(kernel, Spans.of(lengths, torch.device("cpu"), past_keys), scoring, heads * workload.dim)
    return "+".join(call.kernel for call in calls)


TABLE = """
GPU      flash-attn  short                long          mixed                          inside
T4       -           efficient+efficient  efficient     efficient+efficient+efficient  efficient+efficient+efficient
T4       234         efficient+efficient  efficient     efficient+efficient+efficient  efficient+efficient+efficient
A100     -           flash                flash         flash                          flash
A100     234         flash                flash         flash                          flash
L40S     -           flash                flash         flash                          flash
L40S     234         flash                flash         flash                          flash
H100     -           flash                cudnn         cudnn+flash                    cudnn+cudnn+flash
H100     2           flash                cudnn         cudnn+flash                    cudnn+cudnn+flash
H100     24          flash_attn_4         flash_attn_4  flash_attn_4                   flash_attn_4
H100     234         flash_attn_3         flash_attn_3  flash_attn_3                   flash_attn_3
B200     -           flash                cudnn         cudnn+flash                    cudnn+cudnn+flash
B200     23          flash                cudnn         cudnn+flash                    cudnn+cudnn+flash
B200     234         flash_attn_4         flash_attn_4  flash_attn_4                   flash_attn_4
RTX5090  -           flash                flash         flash                          flash
RTX5090  234         flash                flash         flash                          flash
MI300    -           flash                flash         flash                          flash
MI300    234         flash_attn_2         flash_attn_2  flash_attn_2                   flash_attn_2
"""


@pytest.mark.parametrize("row", TABLE.strip().splitlines()[1:], ids=lambda row: "-".join(row.split()[:2]))
def test_the_kernels_of_each_gpu_package_and_batch(row):
    gpu, installed, *expected = row.split()
    assert [kernels(workload_of(gpu, installed), Scoring(1.0), *batch) for batch in BATCHES.values()] == expected


@pytest.mark.parametrize(
    ("gpu", "installed", "workload", "scoring", "expected"),
    [
        ("H100", "", {}, {"sinks": SINKS}, "cudnn"),
        ("H100", "", {}, {"sinks": SINKS, "window": 8}, "flash"),
        ("H100", "", {}, {"dropout": 0.1}, "flash"),
        ("H100", "", {}, {"softcap": 30.0}, "blockwise"),
        ("H100", "", {"has_cudnn": False}, {}, "flash"),
        ("H100", "", {"deterministic": True}, {}, "flash"),
        ("H100", "2", {}, {"softcap": 30.0, "window": 8}, "flash_attn_2"),
        ("H100", "234", {}, {"softcap": 30.0, "window": 8}, "flash_attn_3"),
        ("H100", "234", {}, {"sinks": SINKS, "window": 8}, "flash_attn_4"),
        ("H100", "234", {}, {"sinks": SINKS, "dropout": 0.1}, "flash"),
        ("H100", "234", {}, {"softcap": 30.0, "dropout": 0.1}, "blockwise"),
        ("H100", "234", {"deterministic": True, "dim": 256}, {}, "flash"),
        ("H100", "234", {"dtype": torch.float32}, {}, "efficient"),
        ("H100", "234", {"dtype": torch.float32}, {"sinks": SINKS, "dropout": 0.1}, "efficient"),
        ("H100", "234", {"dtype": torch.float32}, {"window": 8}, "blockwise"),
        ("H100", "234", {"dtype": torch.float32, "has_efficient_dropout": False}, {"dropout": 0.1}, "blockwise"),
        ("H100", "234", {"dtype": torch.float32, "longest": 2**21}, {}, "blockwise"),
        ("H100", "234", {"dtype": torch.float64}, {}, "blockwise"),
        ("H100", "234", {"dim": 512}, {}, "efficient"),
        ("H100", "", {"installed": {3: frozenset({"SOFTCAP"})}}, {"window": 8}, "flash_attn_3"),
        ("H100", "", {"installed": {3: frozenset({"SOFTCAP"})}}, {"softcap": 30.0}, "blockwise"),
        ("H100", "", {"installed": {3: frozenset({"HDIM96"})}, "dim": 80}, {}, "cudnn"),
        ("H100", "", {"installed": {3: frozenset({"BACKWARD"})}}, {}, "cudnn"),
        ("B200", "234", {"dim": 160, "has_cudnn": False}, {}, "flash"),
        ("A100", "234", {}, {"softcap": 30.0, "window": 8}, "flash_attn_2"),
        ("A100", "234", {}, {"sinks": SINKS}, "flash"),
        ("L40S", "234", {"dim": 256}, {}, "flash"),
        ("L40S", "234", {"dim": 256}, {"dropout": 0.1}, "efficient"),
        ("T4", "", {"dtype": torch.bfloat16}, {}, "blockwise"),
        ("MI300", "234", {}, {"window": 8}, "flash"),
        ("MI300", "234", {}, {"softcap": 30.0}, "blockwise"),
        ("H100", "234", {"device_type": "cpu"}, {"sinks": SINKS}, "cpu"),
        ("H100", "234", {"device_type": "cpu"}, {"dropout": 0.1}, "blockwise"),
        ("H100", "234", {}, {"kernel": "flash_attn_2"}, "flash_attn_2"),
        ("A100", "234", {}, {"kernel": "cudnn"}, "cudnn"),
    ],
)
def test_the_fastest_kernel_that_has_every_feature_is_chosen(gpu, installed, workload, scoring, expected):
    chosen = choose_kernel(replace(workload_of(gpu, installed), **workload), Scoring(1.0, **scoring))
    assert chosen == expected


@pytest.mark.parametrize(
    ("lengths", "past_keys", "options", "expected"),
    [
        ([500, 30_000, 9, 1, 40_000], 0, {}, "flash+cudnn+flash+cudnn"),
        ([20_000], 0, {}, "flash"),
        ([20_000], 12_800, {}, "cudnn+cudnn"),
        ([30_000], 12_801, {}, "flash+cudnn+cudnn"),
        ([30_000], 127, {}, "flash+cudnn"),
        ([200, 127], 0, {"kernel": "cudnn"}, "cudnn+flash"),
        ([25_600, 25_601, 64], 0, {"causal": False}, "cudnn+flash+cudnn+flash"),
    ],
)
def test_cudnn_takes_each_document_that_repays_its_plan_and_the_unmasked_keys_that_fill_their_tiles(
    lengths, past_keys, options, expected
):
    assert kernels(workload_of("H100"), Scoring(1.0, **options), lengths, past_keys) == expected


@pytest.mark.parametrize("kernel", ["cudnn", "flash", "flash_attn_2", "efficient"])
def test_no_call_has_more_documents_than_a_launch_grid_and_a_small_workspace_allow(kernel):
    calls = plan_calls(kernel, Spans.of([4] * 70_000, torch.device("cpu")), Scoring(1.0), 128)
    assert [len(call.documents.lengths) for call in calls] == [2048] * 34 + [368]


@pytest.mark.parametrize(
    ("sp", "kv_heads", "exchange"), [(2, 4, "auto"), (8, 1, "auto"), (64, 4, "auto"), (64, 4, "all_to_all")]
)
def test_cudnn_gets_all_of_a_long_document_but_the_past_keys_that_fill_no_tile(sp, kv_heads, exchange):
    cpu, on_flash = torch.device("cpu"), []
    for rank in (0, sp // 2, sp - 1):
        mesh = Mesh(None, cpu, rank, sp, 0, 1, 0, 1)
        layout = layout_of([333, 999_999], mesh, "zigzag" if exchange == "auto" else "none")
        for piece in filter(None, ExchangePlan(layout, 28, kv_heads, None, exchange).calls):
            width = piece.repeats * len(piece.heads) * 128
            for call in plan_calls("cudnn", piece.spans, Scoring(1.0), width):
                keys = call.keys.stop - call.keys.start
                assert call.kernel == "flash" or call.causal or keys % 128 == 0
                if call.kernel == "flash" and call.causal:
                    assert keys**2 * width < CUDNN_WORK, "a document's start, which is too short to repay a plan"
                elif call.kernel == "flash":
                    on_flash.append(keys)
    assert 0 < max(on_flash) < 128


@pytest.mark.parametrize(
    ("kernel", "workload", "scoring", "reason"),
    [
        ("cudnn", {}, {"window": 8}, "has no sliding window. .* takes flash"),
        ("flash", {"dtype": torch.float32}, {}, "needs bfloat16 or float16. .* takes efficient"),
        ("flash_attn_3", {}, {}, "is not installed"),
        ("cpu", {}, {}, "runs only on a CPU"),
    ],
)
def test_a_named_kernel_that_cannot_serve_the_layer_is_an_error(kernel, workload, scoring, reason):
    with pytest.raises(UnsupportedModelError, match=f"attention_kernel is {kernel}, which {reason}"):
        choose_kernel(workload_of("H100", **workload), Scoring(1.0, kernel=kernel, **scoring))


@pytest.mark.parametrize(
    ("gpu", "workload", "scoring", "ending"),
    [
        ("A100", {}, {}, "bfloat16 heads of size 128 runs on flash."),
        ("B200", {}, {}, "and on flash for the others. For more speed, install flash-attn 4."),
        ("A100", {}, {"softcap": 30.0}, "has no soft cap. For more speed, install flash-attn 2."),
        ("H100", {"dtype": torch.float32}, {}, "slower than flash. That needs bfloat16 or float16."),
    ],
)
def test_the_notice_names_the_kernel_and_what_would_be_faster(gpu, workload, scoring, ending):
    workload, scoring = workload_of(gpu, **workload), Scoring(1.0, **scoring)
    assert describe(choose_kernel(workload, scoring), workload, scoring).endswith(ending)


def test_the_notice_is_written_once_for_each_kind_of_layer(monkeypatch):
    described, said = Mock(wraps=describe), []
    for name, value in {"describe": described, "say_once": said.append, "blockwise_attention": Mock()}.items():
        monkeypatch.setattr(f"seqshard.mixers.attention.kernels.{name}", value)
    monkeypatch.setattr("seqshard.mixers.attention.kernels._NOTICES", {})
    for length, window in [(8, None), (9, None), (8, 4), (9, 4)]:
        states = torch.empty(length, 1, 8, device="meta")
        attend(states, states, states, Spans.of([length], torch.device("cpu")), Scoring(1.0, window))
    assert described.call_count == 2
    assert ["with a sliding window" in text for text in said] == [False, False, True, True]
