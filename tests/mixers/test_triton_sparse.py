"""The Triton kernels of the indexer and of sparse attention, on a GPU or in the interpreter, against dense torch."""

import sys

import numpy as np
import pytest
import torch

from seqshard.mixers.sparse import triton_attention, triton_common, triton_indexer
from tests.support.cases import exhaustive_except
from tests.support.commands import run
from tests.support.reference import GRADIENT_TOLERANCE, relative_error
from tests.support.simulated_cuda import counted
from tests.support.sparse_kernels import (
    ATTENTIONS,
    INDEXERS,
    Heads,
    Indexer,
    best_of,
    dense_attention,
    dense_scores,
    seen_of,
    sight_of,
)

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = {
    "packed": [(1, None), (2, None), (41, None), (3, None), (9, None)],
    "tree": [(5, None), (19, 0), (2, 1), (1, 1), (21, 0), (2, 4), (6, None)],
}
# In no order, as a rank may hold them: first tokens, last tokens, and those after a fork.
QUERIES = [43, 0, 2, 26, 27, 49, 55]
LONG_LAYOUTS = {
    "packed": [(1, None), (3, None), (2500, None), (96, None)],
    "tree": [(2201, None), (300, 0), (2, 1), (1, 1), (96, 0)],
}
LONG_QUERIES = [*range(6), *range(2400, 2600)]
HEADS = {
    "shared": Heads(3, 1, 24, 24, slice(0, 24), window=4, has_sinks=True, budget=3),
    "all_blocks": Heads(2, 1, 8, 8, slice(0, 8), window=18, has_sinks=True),
    "latent": Heads(19, 1, 25, 25, slice(None, 18), budget=18),
    "grouped": Heads(6, 2, 7, 19, slice(7, None), size=3, window=2, budget=6),
    "overlapping": Heads(2, 2, 6, 11, slice(2, 9), size=2),
}
COMPILED = [
    *(f"{model}:packed:bfloat16" for model in ATTENTIONS),
    *(f"{model}:tree:float16" for model in ("deepseek_v4", "deepseek_v32", "qwen4")),
]


@pytest.fixture
def small_tiles(monkeypatch):
    """So that tiny inputs take several tiles of each kind, and several chunks."""
    for name, size in {"QUERY_TILE": 16, "KEY_TILE": 16, "SCAN_TILE": 16, "SCORES": 700}.items():
        monkeypatch.setattr(triton_indexer, name, size)
    monkeypatch.setattr(triton_attention, "PROBABILITIES", 300)
    for name, tiling in triton_attention.TILINGS.items():
        monkeypatch.setitem(triton_attention.TILINGS, name, tiling | {key: 16 for key in tiling if key.isupper()})


def strided(values, dtype, device):
    """Its first axes are swapped in memory, and NaNs follow each row."""
    padded = torch.nn.functional.pad(values.transpose(0, 1), (0, 16), value=torch.nan).contiguous()
    return padded.to(device, dtype)[..., :-16].transpose(0, 1)


def assert_chooses_the_best(indexer, nodes, queries, dtype, device, rate=1):
    """Small whole numbers make every score exact, and many of them equal."""
    generator = torch.Generator().manual_seed(0)
    _, (seen, mask) = sight_of(nodes, queries, 0, rate, device)
    shapes = (len(mask), indexer.heads, indexer.dim), (mask.shape[1], indexer.members, indexer.dim)
    query, keys = (strided(torch.randint(-1, 2, shape, generator=generator).float(), dtype, device) for shape in shapes)
    weights = torch.randint(-2, 3, shapes[0][:2], generator=generator).to(device) / 2

    chosen = triton_indexer.choose_blocks(query, weights, keys, seen, indexer.budget, indexer.rectified)

    assert chosen.dtype == torch.int32
    assert chosen.tolist() == best_of(dense_scores(query, weights, keys, mask, indexer.rectified), indexer.budget)


def assert_attends_as_dense(heads, nodes, queries, dtype, device, rate=None):
    generator = torch.Generator().manual_seed(0)
    sights = sight_of(nodes, queries, heads.window, rate or heads.size, device)
    (seen_tokens, token_mask), (seen_blocks, block_mask) = sights
    row, chosen = (heads.groups, heads.width), None
    shapes = (
        (len(queries), heads.count, heads.key_dim),
        (token_mask.shape[1], *row),
        (block_mask.shape[1], heads.size, *row),
    )
    inputs = [strided(torch.randn(shape, generator=generator), dtype, device) for shape in shapes]
    inputs += [torch.randn(heads.count, generator=generator).to(device)] if heads.has_sinks else []
    if heads.budget:
        scores = torch.rand(block_mask.shape, generator=generator).masked_fill(~block_mask.cpu(), -torch.inf)
        # The -1s may be anywhere.
        chosen = (
            torch.tensor(best_of(scores, heads.budget), dtype=torch.int32).view(-1, heads.budget).roll(1, 1).to(device)
        )
        block_mask = (chosen[..., None] == torch.arange(block_mask.shape[1], device=device)).any(1)
    settings = heads.key_dim**-0.5, heads.values

    arguments = *[*inputs, None][:4], chosen, seen_tokens, seen_blocks, *settings
    output, log_sum_exp = triton_attention.forward(*arguments)
    upstream = strided(torch.randn(output.shape, generator=generator), dtype, device)
    gradients = triton_attention.backward(*arguments, output, log_sum_exp, upstream)

    leaves = [part.double().requires_grad_() for part in inputs]
    expected, expected_log_sum_exp = dense_attention(*[*leaves, None][:4], token_mask, block_mask, *settings)
    wanted = expected, *torch.autograd.grad(expected, leaves, upstream.double())
    torch.testing.assert_close(log_sum_exp, expected_log_sum_exp.float(), rtol=1e-5, atol=1e-5)
    assert (gradients[3] is not None) == heads.has_sinks
    assert [part.dtype for part in (output, *gradients[:3])] == [dtype, dtype, torch.float32, torch.float32]
    # In half precision, the probabilities, the scores' gradients and the results are each rounded once.
    limit = max(GRADIENT_TOLERANCE, torch.finfo(dtype).eps)
    for actual, part in zip((output, *gradients), wanted, strict=False):
        assert actual.shape == part.shape
        assert relative_error(actual.double(), part.detach()) <= limit if part.any() else not actual.any()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("indexer", [Indexer(2, 5, 7), Indexer(1, 16, 18), Indexer(3, 20, 3, 2, False)], ids=str)
def test_the_best_blocks_are_chosen_and_of_equal_ones_the_earliest(indexer, layout, dtype, device):
    assert_chooses_the_best(indexer, LAYOUTS[layout], [*range(39, 56), *range(5), *range(24, 29)], dtype, device)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("heads", HEADS)
def test_attention_and_its_gradients_match_dense_attention(heads, layout, dtype, device):
    assert_attends_as_dense(HEADS[heads], LAYOUTS[layout], QUERIES, dtype, device)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [[], [0, 2]], ids=str)
@pytest.mark.parametrize("heads", exhaustive_except(["shared", "latent"], "latent"))
def test_there_may_be_no_block_no_token_and_no_query(heads, queries, device):
    assert_chooses_the_best(Indexer(2, 4, 2), [(3, None)], queries, torch.float16, device, rate=4)
    assert_attends_as_dense(HEADS[heads], [(3, None)], queries, torch.float16, device, rate=4)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", INDEXERS)
def test_the_best_blocks_are_chosen_at_real_shapes(model, layout, device):
    indexer = INDEXERS[model]
    assert_chooses_the_best(indexer, LONG_LAYOUTS[layout], LONG_QUERIES, torch.bfloat16, device, indexer.members)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", ATTENTIONS)
def test_attention_matches_dense_attention_at_real_shapes(model, layout, device):
    assert_attends_as_dense(ATTENTIONS[model], LONG_LAYOUTS[layout], LONG_QUERIES, torch.bfloat16, device)


@pytest.mark.gpu
def test_the_tiny_cases_hold_on_a_gpu_in_fp32(small_tiles, device):
    assert_chooses_the_best(Indexer(2, 5, 7), LAYOUTS["tree"], range(56), torch.float32, device)
    assert_attends_as_dense(HEADS["grouped"], LAYOUTS["tree"], range(56), torch.float32, device)


@pytest.mark.filterwarnings("ignore:.*(invalid value|NaN).*:RuntimeWarning")
def test_scores_that_are_nan_choose_no_block_out_of_bounds(device):
    queries, keys = torch.ones(2, 1, 4, device=device), torch.ones(9, 1, 4, device=device)
    weights, seen = torch.tensor([[torch.nan], [1]], device=device), seen_of([0, 8], [9, 9], device=device)

    chosen = triton_indexer.choose_blocks(queries, weights, keys, seen, 2, True)

    assert chosen.tolist() == [[0, 1], [8, -1]]


def test_a_query_fills_its_budget_even_if_its_scores_overflow(device):
    queries, keys = torch.ones(1, 1, 4, device=device), torch.ones(9, 1, 4, device=device)
    weights, seen = torch.tensor([[-torch.inf]], device=device), seen_of([3], [9], device=device)

    with np.errstate(invalid="ignore"):
        assert triton_indexer.choose_blocks(queries, weights, keys, seen, 2, True).tolist() == [[3, 4]]


@pytest.mark.slow
def test_the_kernels_run_on_their_tensors_device_and_the_host_never_waits(cuda_ranks):
    counts = cuda_ranks(devices=2).run(counts_on_another_device)[0]

    assert not counts.syncs
    kernels = "score", "keep", "forward", "mean", "score_gradient", "input_gradient"
    assert [counts.launches[f"{name}_kernel"] for name in kernels] == [1] * 6


def counts_on_another_device(mesh):
    """The simulated device refuses a launch if another device is the current one."""
    device = torch.device("cuda", mesh.device.index + 1)
    query, blocks = (torch.ones(*shape, 8, dtype=torch.bfloat16, device=device) for shape in ((1, 2), (4, 1, 1)))
    seen = seen_of([0], [4], device=device)
    with counted() as counts:
        chosen = triton_indexer.choose_blocks(query, query[..., 0], blocks[:, 0], seen, 2, True)
        arguments = query, blocks[:, 0], blocks, query[0, :, 0], chosen, seen, seen, 1.0, slice(8)
        output, log_sum_exp = triton_attention.forward(*arguments)
        triton_attention.backward(*arguments, output, log_sum_exp, output)
    return counts


@pytest.mark.gpu
def test_rows_past_two_billion_elements_are_reached(device):
    heads, far = ATTENTIONS["deepseek_v32"], 2**31 // 576 + 1
    blocks = torch.zeros(far + 1, 1, 1, heads.width, dtype=torch.bfloat16, device=device)
    blocks[far] = 1
    query, seen = blocks.new_ones(1, heads.count, heads.key_dim), seen_of([far - 3], [far + 1], device=device)

    chosen = triton_indexer.choose_blocks(query[..., :128], query[..., 0], blocks[:, 0, :, :128], seen, 1, True)
    arguments = query, blocks[:0, 0], blocks, None, chosen, seen_of([0], [0], device=device), seen, 0.01, heads.values
    output, log_sum_exp = triton_attention.forward(*arguments)
    gradient = triton_attention.backward(*arguments, output, log_sum_exp, output)[2]

    assert chosen.tolist() == [[far]]
    assert output.eq(1).all()
    assert gradient[far, 0, 0, heads.values].eq(heads.count).all()


@pytest.mark.slow
@pytest.mark.parametrize("target", exhaustive_except(["sm_80", "sm_90", "sm_100", "gfx942"], "sm_90"))
@pytest.mark.parametrize("case", exhaustive_except(COMPILED, "qwen4:packed:bfloat16"))
def test_the_kernels_compile_without_spills_and_within_shared_memory(case, target, tmp_path):
    kinds = ["attention", *(["indexer"] if case.partition(":")[0] in INDEXERS else [])]
    program = (
        sys.executable,
        "-m",
        "tests.mixers.compile_sparse_kernels",
        *(f"{kind}:{case}:{target}" for kind in kinds),
    )

    lines = run(*program, TRITON_INTERPRET=None, TRITON_CACHE_DIR=tmp_path).stdout.splitlines()

    assert len(lines) == 2 + 2 * len(kinds)
    assert [line for line in lines if not line.endswith(": fits")] == []


def test_a_chunk_of_queries_holds_a_bounded_number_of_scores():
    widths = np.array([1] * 9 + [50] + [4] * 7)

    chunks = [(chunk.start, chunk.stop, width) for chunk, width in triton_common.chunks(widths, 20, 2)]

    assert chunks == [(0, 8, 1), (8, 10, 50), (10, 14, 4), (14, 17, 4)]


def test_at_a_million_tokens_the_indexer_moves_under_a_tenth_of_what_unfused_scores_would():
    """DeepSeek-V4 on the last of 8 contiguous shards, which has the most work."""
    tokens, (heads, dim, budget, *_) = 2**20, INDEXERS["deepseek_v4"]
    stops = np.arange(tokens * 7 // 8 + 1, tokens + 1) // 4
    shapes = (len(stops), heads, dim), (tokens // 4, 1, dim)
    queries, keys = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    # Each head's fp32 score is written, read and written by the ReLU, and read by the sum.
    unfused = int(stops.sum()) * heads * 4 * 4

    moved = triton_indexer.moved_bytes(queries, keys, seen_of(0 * stops, stops), budget)

    assert 2 * unfused == pytest.approx(66e12, rel=0.01)  # with recomputation
    assert unfused / 64 < moved < 2 * unfused / 10


def test_what_the_kernels_cannot_serve_is_named(monkeypatch):
    def obstacles(dim, dtype=torch.bfloat16, key_dtype=torch.bfloat16):
        query, keys = torch.empty(1, 2, dim, dtype=dtype), torch.empty(1, 1, dim, dtype=key_dtype)
        return triton_indexer.obstacle(query, keys), triton_attention.obstacle(query, keys, slice(0, dim))

    assert all("need a GPU" in text for text in obstacles(64))
    monkeypatch.setattr(triton_common, "is_ampere_or_later", lambda _: True)
    assert obstacles(64) == (None, None)
    assert all("not in torch.float32" in text for text in obstacles(64, torch.float32, torch.float32))
    assert all("torch.bfloat16 and torch.float16" in text for text in obstacles(64, torch.float16))
    assert all("640" in text for text in obstacles(640))
    for heads in ATTENTIONS.values():
        query, tokens = (torch.empty(1, heads.groups, dim, dtype=torch.float16) for dim in (heads.key_dim, heads.width))
        assert triton_attention.obstacle(query, tokens, heads.values) is None
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert "deterministic" in obstacles(64)[1]
