"""The convolution and the gated delta rule on shards, against a token-by-token loop over each document."""

import random
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from math import prod
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from seqshard import prefixes
from seqshard.mixers.recurrent import conv, delta_rule, fla, scan
from seqshard.mixers.recurrent.halo import Halo
from seqshard.parallel import prefix_tree
from seqshard.parallel.layout import Spans
from tests.parallel.common import layout_of, tree_layout_of
from tests.support.cases import exhaustive_except
from tests.support.commands import run_python
from tests.support.fla_stand_in import fla_installed
from tests.support.reference import relative_error
from tests.support.trees import branching, group


def silu_convolution(states, weight, halo):
    return conv.ShortConvolution(weight.shape[1], "silu").forward(halo, states, weight)


def looped_convolution(states, weight, lengths):
    reach = weight.shape[1] - 1
    windows = [F.pad(document, (0, 0, reach, 0)).unfold(0, reach + 1, 1) for document in states.split(lengths)]
    return F.silu((torch.cat(windows) * weight).sum(2))


def looped_delta_rule(query, key, value, log_decay, rate, lengths, states=None):
    """The state after each token is added to `states`."""
    query, key = (
        (states / (states.square().sum(2, keepdim=True) + 1e-6).sqrt()).repeat_interleave(
            value.shape[1] // key.shape[1], 1
        )
        for states in (query, key)
    )
    starts, outputs = set(Spans.of(lengths, "cpu").offsets.tolist()), []
    for token, (q, k, v, g, b) in enumerate(zip(query, key, value, log_decay, rate, strict=True)):
        if token in starts:
            state = v.new_zeros(len(v), k.shape[1], v.shape[1])
        state = state * g.exp().view(len(v), -1, 1)
        state = state + k[..., None] * (b[:, None] * (v - (k[..., None] * state).sum(1)))[:, None]
        outputs.append((q[..., None] * state).sum(1) / q.shape[1] ** 0.5)
        if states is not None:
            states.append(state)
    return torch.stack(outputs)


def draw_lengths(rng):
    return [rng.choice([1, 1, 2, 3, 4, 8, 13, 30]) for _ in range(rng.randint(1, 4))]


def freedom_of(seed):
    """Every other case has its documents in the order that a hybrid model trains on."""
    return ("none", "order")[seed % 2]


def is_kda(seed):
    return seed % 4 > 1


def draw_rule_inputs(tokens, qk_heads, heads, key_dim, value_dim, device, by_channel=False):
    decays = (heads, key_dim) if by_channel else (heads,)
    shapes = [(qk_heads, key_dim), (qk_heads, key_dim), (heads, value_dim), decays, (heads,)]
    *states, decay, rate = (torch.randn(tokens, *shape, dtype=torch.float64).to(device) for shape in shapes)
    # From a head or channel that barely forgets to one that forgets at once.
    speeds = torch.logspace(-3, 1.5, prod(decays), device=device).view(decays)
    return [*states, -F.softplus(decay) * speeds, rate.sigmoid()]


def sharded(function, layout, per_token, *shared, upstream):
    """The full output, and the gradients summed over the ranks."""
    leaves = [leaf.detach().requires_grad_() for leaf in (*per_token, *shared)]
    local = function(*(layout.shard(leaf[None]) for leaf in leaves[: len(per_token)]), *leaves[len(per_token) :])
    gradients = torch.autograd.grad(local, leaves, layout.shard(upstream[None]).to(local.dtype))
    for gradient in gradients:
        dist.all_reduce(gradient)
    return [layout.gather(local.detach())[0], *gradients]


def looped(function, inputs, lengths, upstream):
    leaves = [leaf.detach().double().requires_grad_() for leaf in inputs]
    output = function(*leaves, lengths)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]


def convolve_drawn_cases(mesh):
    for seed in range(60):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        lengths, width = draw_lengths(rng), rng.choice([1, 2, 4, 4, 7])
        shapes = [(sum(lengths), 5), (sum(lengths), 5), (5, width)]
        states, upstream, weight = (torch.randn(shape, dtype=torch.float64).to(mesh.device) for shape in shapes)
        layout = layout_of(lengths, mesh, freedom_of(seed))
        function = partial(silu_convolution, halo=Halo(layout, width - 1))
        torch.testing.assert_close(
            sharded(function, layout, [states], weight, upstream=upstream),
            looped(looped_convolution, [states, weight], lengths, upstream),
        )


@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3, 4], 1, 3))
@pytest.mark.slow
def test_the_convolution_equals_each_document_alone_for_any_lengths_and_width(ranks, sp):
    ranks(sp).run(convolve_drawn_cases)


def draw_tree(rng, mesh, freedom):
    """Of 2 to some 100 tokens. With prefixes of any length, forks fall on all sides of shard and chunk edges."""
    sizes = rng.choice([[1], [1, 2, 3], [1, 2, 3, 4, 5, 8, 13], [1, 4, 30]])
    forks = [(0, 0, rng.choice(sizes) + rng.choice([0, 0, 20]))]
    for number in range(1, rng.choice([2, 3, 5, 10])):
        source = rng.choice([number - 1, rng.randrange(number)])
        _, kept, added = forks[source]
        places = [rng.randint(1, kept + added), kept or 1, min(kept + 1, kept + added)] + [0] * (number > 1)
        kept = rng.choice(places)
        forks.append((source, kept, rng.choice(sizes + [0] * bool(kept))))
    with mock.patch.object(prefixes, "SHORTEST_PREFIX", 1), mock.patch.object(prefix_tree, "LEAST_SAVING", 0):
        return tree_layout_of(branching(*forks), mesh, freedom)


def on_tree(function, oracle, layout, per_token, *shared):
    """The results on the distinct tokens' shards, and those of each document alone."""
    nodes, sources = (rows.to(layout.device) for rows in (layout.tree.nodes, layout.tree.sources))
    leaves = [leaf.detach().requires_grad_() for leaf in (*per_token, *shared)]
    inputs = [leaf.double()[nodes] for leaf in leaves[: len(per_token)]] + leaves[len(per_token) :]
    expected = oracle(*inputs, layout.documents.lengths)
    upstream = torch.randn(expected.shape).to(per_token[0]).double()
    gradients = torch.autograd.grad(expected, leaves, upstream)
    summed = torch.zeros_like(upstream).index_add(0, sources[nodes], upstream)
    output, *actual = sharded(function, layout, [part[nodes] for part in per_token], *shared, upstream=summed)
    actual[: len(per_token)] = [gradient[sources] for gradient in actual[: len(per_token)]]
    return [output, *actual], [expected.detach().to(output.dtype), *gradients]


def convolve_drawn_trees(mesh):
    for seed in range(60):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        layout, width = draw_tree(rng, mesh, freedom_of(seed)), rng.choice([1, 2, 4, 4, 7])
        shapes = [(layout.counts.total, 5), (5, width)]
        states, weight = (torch.randn(shape, dtype=torch.float64).to(mesh.device) for shape in shapes)
        function = partial(silu_convolution, halo=Halo(layout, width - 1))
        torch.testing.assert_close(*on_tree(function, looped_convolution, layout, [states], weight))


@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3, 4], 1, 3))
@pytest.mark.slow
def test_the_convolution_reaches_back_through_the_forks_of_any_tree(ranks, sp):
    ranks(sp).run(convolve_drawn_trees)


def scan_drawn_cases(mesh):
    for seed in range(40):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        lengths, qk_heads = draw_lengths(rng), rng.randint(1, 2)
        inputs = draw_rule_inputs(sum(lengths), qk_heads, qk_heads * rng.randint(1, 3), 6, 4, mesh.device, is_kda(seed))
        upstream, layout = torch.randn_like(inputs[2]), layout_of(lengths, mesh, freedom_of(seed))
        function = partial(delta_rule.gated_delta_rule, halo=Halo(layout, 0))
        chunk, segments = rng.choice([1, 4, 4, 64]), rng.choices([1, 1, 2, 3], k=mesh.sp_size)[mesh.sp_rank]
        with mock.patch.multiple(delta_rule, CHUNK=chunk, _segments=mock.Mock(return_value=segments)):
            actual = sharded(function, layout, inputs, upstream=upstream)
        torch.testing.assert_close(actual, looped(looped_delta_rule, inputs, lengths, upstream))


@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3, 4], 1, 3))
@pytest.mark.slow
def test_the_delta_rule_equals_each_document_alone_for_any_lengths_chunks_and_segments(ranks, sp):
    ranks(sp).run(scan_drawn_cases)


def strong_decay_errors(mesh, by_channel, decays):
    torch.manual_seed(0)
    lengths = [90, 45]
    query, key, value, like, rate = draw_rule_inputs(sum(lengths), 1, 2, 8, 4, mesh.device, by_channel)
    log_decay = -torch.tensor(decays)[torch.randint(len(decays), like.shape)].to(mesh.device)
    inputs = [part.float() for part in (query, key, value, log_decay, 2 * rate)]
    upstream, layout = torch.randn_like(value), layout_of(lengths, mesh)
    actual = sharded(partial(delta_rule.gated_delta_rule, halo=Halo(layout, 0)), layout, inputs, upstream=upstream)
    return list(map(relative_error, actual, looped(looped_delta_rule, inputs, lengths, upstream)))


@pytest.mark.parametrize("decays", [[15.0, 20.0], [1e-3] * 7 + [1e5]], ids=["all strong", "weak beside huge"])
@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.slow
def test_strong_decays_and_negative_eigenvalues_cost_fp32_no_accuracy(ranks, by_channel, decays):
    assert all(error < 5e-6 for error in ranks(sp=3).run(strong_decay_errors, by_channel, decays)[0])


def saved_over_inputs(mesh, by_channel):
    inputs = [leaf.requires_grad_() for leaf in draw_rule_inputs(128, 2, 2, 64, 64, mesh.device, by_channel)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one.untyped_storage().nbytes()), id):
        delta_rule.gated_delta_rule(*inputs, Halo(layout_of([128], mesh), 0))
    return sum(saved) / sum(leaf.nbytes for leaf in inputs)


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.slow
def test_the_delta_rule_saves_about_twice_its_inputs(ranks, by_channel):
    assert ranks().run(saved_over_inputs, by_channel)[0] < 2.1


def scan_drawn_trees(mesh, kernel):
    for seed in range(40):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        layout, qk_heads = draw_tree(rng, mesh, freedom_of(seed)), rng.randint(1, 2)
        heads = qk_heads * rng.randint(1, 3)
        inputs = draw_rule_inputs(layout.counts.total, qk_heads, heads, 6, 4, mesh.device, is_kda(seed))
        function = partial(delta_rule.gated_delta_rule, halo=Halo(layout, 0))
        if kernel == "fla":
            with fla_installed(takes_fp32=True) as spy:
                results = on_tree(function, looped_delta_rule, layout, [part.float() for part in inputs])
            assert 1 <= spy.call_count <= 3
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
            continue
        chunk, segments = rng.choice([1, 4, 4, 64]), rng.choices([1, 1, 2, 5], k=mesh.sp_size)[mesh.sp_rank]
        with mock.patch.multiple(delta_rule, CHUNK=chunk, _segments=mock.Mock(return_value=segments)):
            torch.testing.assert_close(*on_tree(function, looped_delta_rule, layout, inputs))


@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3, 4], 4))
@pytest.mark.parametrize("kernel", ["torch", "fla"])
@pytest.mark.slow
def test_the_delta_rule_forks_its_state_in_any_tree(ranks, sp, kernel):
    ranks(sp).run(scan_drawn_trees, kernel)


def prefill_errors(mesh, lengths, inputs, freedom="none"):
    """Of this rank's outputs, and of the states after the documents that end here."""
    layout, states = layout_of(lengths, mesh, freedom), []
    expected = looped_delta_rule(*(part.double() for part in inputs), lengths, states)
    start, count = sum(layout.counts.real[: mesh.sp_rank]), layout.counts.real[mesh.sp_rank]
    # In another order than the tokens', and each twice, as when two ranks want it.
    places = layout.places(torch.arange(sum(lengths))) - start
    ends = [end - 1 for end in accumulate(lengths) if 0 <= places[end - 1] < count][::-1] * 2
    after = places[ends].to(mesh.device)
    local = (layout.shard(part[None]) for part in inputs)
    output, last = delta_rule.delta_rule_with_states(*local, Halo(layout, 0), after)
    errors = [relative_error(layout.gather(output)[0], expected)]
    return errors + [relative_error(state, states[end]) for state, end in zip(last, ends, strict=True)]


def prefill_drawn_cases(mesh, kernel):
    for seed in range(25):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        lengths = draw_lengths(rng)
        inputs = [part.float() for part in draw_rule_inputs(sum(lengths), 2, 4, 6, 4, mesh.device, is_kda(seed))]
        with (
            fla_installed(takes_fp32=True) if kernel == "fla" else nullcontext() as spy,
            mock.patch.multiple(delta_rule, CHUNK=4, _segments=mock.Mock(return_value=rng.randint(1, 3))),
        ):
            assert max(prefill_errors(mesh, lengths, inputs, freedom_of(seed))) < 1e-5
        assert kernel != "fla" or 1 <= spy.call_count <= 3


@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3, 4], 3))
@pytest.mark.parametrize("kernel", ["torch", "fla"])
@pytest.mark.slow
def test_a_prefill_gives_the_state_after_each_document(ranks, sp, kernel):
    ranks(sp).run(prefill_drawn_cases, kernel)


def order_of_work(mesh):
    events = []

    def noting(event, function):
        return lambda *args, **kwargs: events.append(event) or function(*args, **kwargs)

    layout = layout_of([64 * mesh.sp_size], mesh)
    inputs = [leaf.requires_grad_() for leaf in draw_rule_inputs(64, 1, 2, 6, 4, mesh.device)]
    with (
        mock.patch.object(dist, "all_to_all_single", noting("exchange", dist.all_to_all_single)),
        mock.patch.object(scan.Recurrence, "step", noting("chunk", scan.Recurrence.step)),
    ):
        delta_rule.gated_delta_rule(*inputs, Halo(layout, 0)).sum().backward()
    return " ".join(events)


def test_ranks_work_out_their_maps_before_one_exchange_and_so_form_no_chain(ranks):
    first, *middle, last = ranks(sp=4).run(order_of_work)
    assert first == "chunk exchange chunk exchange chunk"
    assert middle == ["chunk chunk exchange chunk chunk exchange chunk"] * 2
    assert last == "exchange chunk chunk exchange chunk"


def rows_sent(mesh, documents):
    """To other ranks, in each exchange of the convolution and the delta rule, forward and backward."""
    layout = tree_layout_of(documents, mesh)
    halo, inputs = Halo(layout, 3), draw_rule_inputs(layout.local_count, 1, 1, 4, 4, mesh.device)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        states = inputs[0].requires_grad_().flatten(1)
        mixed = silu_convolution(states, states.new_ones(4, 4), halo)[:, None]
        delta_rule.gated_delta_rule(mixed, mixed, mixed, *inputs[3:], halo).sum().backward()
    return [sum(call.args[3]) - call.args[3][mesh.sp_rank] for call in spy.call_args_list]


def test_a_fork_crosses_to_a_rank_once_and_through_no_other_rank(ranks):
    """The first rank holds the prompt and two responses, and each other rank ten responses."""
    first, *others = ranks(sp=4).run(rows_sent, group(16, [2] * 32))
    assert first == [3 * 3, 3, 0, 0]
    assert others == [[0, 0, 1, 3]] * 3


def flops_of(layout):
    inputs = [leaf.requires_grad_() for leaf in draw_rule_inputs(layout.local_count, 1, 1, 64, 64, layout.device)]
    with FlopCounterMode(display=False) as counter:
        delta_rule.gated_delta_rule(*inputs, Halo(layout, 0)).sum().backward()
    return counter.get_total_flops()


def flops_beside_one_document(mesh, documents):
    layout = tree_layout_of(documents, mesh)
    return flops_of(layout) / flops_of(layout_of([layout.counts.total], mesh))


@pytest.mark.parametrize(("prompt", "responses"), [(512, [32] * 8), (128, [4] * 48)])
def test_the_flops_on_a_tree_follow_its_distinct_tokens(ranks, prompt, responses):
    assert max(ranks(sp=2).run(flops_beside_one_document, group(prompt, responses))) < 1.4


@pytest.mark.slow
def test_an_old_flash_linear_attention_is_refused(tmp_path):
    (tmp_path / "fla.py").write_text("__version__ = '0.4.1'")
    source = """
        import pytest
        from seqshard.mixers.recurrent.fla import has_fla
        with pytest.raises(ImportError, match="0.4.1 is installed, but seqshard needs 0.6"):
            has_fla()
    """
    run_python(source, PYTHONPATH=str(tmp_path))


FLA_CASES = [[500], [3, 290, 1, 1, 70], [130, 130], [2, 1], [1], [5]]


def errors_of_fla(mesh, by_channel):
    """The error of each output and gradient, in each case."""
    errors = []
    for seed, lengths in enumerate(FLA_CASES):
        torch.manual_seed(seed)
        layout, tokens = layout_of(lengths, mesh), sum(lengths)
        halo = Halo(layout, 3)
        inputs = [part.bfloat16() for part in draw_rule_inputs(tokens, 2, 4, 128, 128, mesh.device, by_channel)]
        inputs[3] = inputs[3].float()
        states, weight = (torch.randn(shape).to(mesh.device).bfloat16() for shape in [(tokens, 1024), (1024, 4)])
        assert fla.runs_fla(states)
        for function, oracle, per_token, shared, like in [
            (delta_rule.gated_delta_rule, looped_delta_rule, inputs, [], inputs[2]),
            (silu_convolution, looped_convolution, [states], [weight], states),
        ]:
            upstream = torch.randn(like.shape).to(like).double()
            actual = sharded(partial(function, halo=halo), layout, per_token, *shared, upstream=upstream)
            expected = looped(oracle, [*per_token, *shared], lengths, upstream)
            # A document's first decay has a gradient of 0, which is all there is for one token.
            errors += [relative_error(ours, exact) for ours, exact in zip(actual, expected, strict=True) if exact.any()]
    return errors


@pytest.mark.gpu
@pytest.mark.parametrize("sp", [1, 2, 3, 4])
@pytest.mark.parametrize("by_channel", [False, True])
def test_flash_linear_attention_on_uneven_shards_is_as_accurate_as_on_one_device(ranks, sp, by_channel):
    pytest.importorskip("fla")
    (full,), shards = ranks().run(errors_of_fla, by_channel), ranks(sp).run(errors_of_fla, by_channel)[0]
    assert max(full) < 0.03
    assert all(error <= max(1.5 * limit, 2**-7) for error, limit in zip(shards, full, strict=True)), (shards, full)


def tree_errors_of_fla(mesh, by_channel):
    torch.manual_seed(0)
    layout = tree_layout_of(branching((0, 0, 300), (0, 140, 20), (0, 140, 3), (1, 142, 70), (0, 0, 9)), mesh)
    inputs = [
        part.bfloat16() for part in draw_rule_inputs(layout.counts.total, 2, 4, 128, 128, mesh.device, by_channel)
    ]
    inputs[3] = inputs[3].float()
    assert fla.runs_fla(inputs[2])
    results = on_tree(partial(delta_rule.gated_delta_rule, halo=Halo(layout, 0)), looped_delta_rule, layout, inputs)
    return max(map(relative_error, *results))


@pytest.mark.gpu
@pytest.mark.parametrize("sp", [1, 2, 3, 4])
@pytest.mark.parametrize("by_channel", [False, True])
def test_flash_linear_attention_forks_its_state(ranks, sp, by_channel):
    pytest.importorskip("fla")
    assert max(ranks(sp).run(tree_errors_of_fla, by_channel)) < 0.03


def prefill_errors_of_fla(mesh, by_channel):
    errors = []
    for seed, lengths in enumerate(FLA_CASES):
        torch.manual_seed(seed)
        inputs = [part.bfloat16() for part in draw_rule_inputs(sum(lengths), 2, 4, 128, 128, mesh.device, by_channel)]
        inputs[3] = inputs[3].float()
        assert fla.runs_fla(inputs[2])
        errors += prefill_errors(mesh, lengths, inputs)
    return max(errors)


@pytest.mark.gpu
@pytest.mark.parametrize("sp", [1, 2, 3, 4])
@pytest.mark.parametrize("by_channel", [False, True])
def test_flash_linear_attention_gives_a_prefill_its_states(ranks, sp, by_channel):
    pytest.importorskip("fla")
    assert max(ranks(sp).run(prefill_errors_of_fla, by_channel)) < 0.03
