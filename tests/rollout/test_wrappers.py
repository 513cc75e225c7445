"""Rollouts in the middle of training: under DDP, FSDP2, ZeRO, LoRA and autocast."""

import copy
from contextlib import contextmanager

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from seqshard.rollout import prefill
from tests.rollout.common import (
    arguments_of,
    assert_same_samples,
    assert_stock_log_probs,
    continued,
    log_probs_of,
    mixed_prompts,
    parallel,
    placeholders,
    roll_out,
    roll_out_on_ranks,
    tokens_of,
)
from tests.support.batches import collate, make_documents, to_device
from tests.support.methods import classifier
from tests.support.models import V4_WITHOUT_CHOICES, randomise, tiny, with_lora
from tests.support.reference import document_statistics, reference_step
from tests.support.steps import assert_same_step, checkpointed, raised_by


@contextmanager
def _wrapped(mesh, model, wrapper):
    """The outermost module, and a function that runs a loss's backward and gives the full gradients."""

    def trained():
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def plain_backward(loss):
        loss.backward()
        full = {name: getattr(w.grad, "full_tensor", w.grad.clone)().cpu() for name, w in trained().items()}
        model.zero_grad()
        return full

    if wrapper == "ddp":
        yield DistributedDataParallel(model), plain_backward
    elif wrapper == "fsdp2":
        everyone = init_device_mesh(mesh.device.type, (mesh.world_size,))
        units = [
            module for module in model.modules() if type(module).__name__.endswith(("DecoderLayer", "VisionBlock"))
        ]
        units += [model.get_input_embeddings(), model.get_output_embeddings()]
        for module in (*units, model):
            fully_shard(module, mesh=everyone, mp_policy=MixedPrecisionPolicy(param_dtype=torch.float32))
        yield model, plain_backward
    else:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        zero = {"stage": int(wrapper[-1]), "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=torch.optim.SGD(trained().values(), lr=0), config=config
        )

        def zero_backward(loss):
            engine.backward(loss)
            full = {name: deepspeed.utils.safe_get_full_grad(w).cpu().clone() for name, w in trained().items()}
            engine.step()
            return full

        try:
            yield engine, zero_backward
        finally:
            engine.destroy()


def _train_and_roll(mesh, model, wrapper, calls, batches, options):
    model = checkpointed(parallel(mesh, model), reentrant=False)
    rollouts, steps = [], []
    with _wrapped(mesh, model, wrapper) as (outer, backward):
        # Trainer gives the model within the wrapper, and a script may give the wrapper.
        for replicas, given in zip(calls, (model, outer), strict=True):
            rollouts.append(roll_out(given, replicas[mesh.dp_rank], **options)[0])
            assert all(module.training for module in model.modules())
            assert wrapper != "fsdp2" or all(isinstance(weight, DTensor) for weight in model.parameters())
            loss = outer(**to_device(batches[mesh.dp_rank], mesh.device)).loss
            steps.append((loss.item(), backward(loss)))
    return rollouts, steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "wrapper"),
    [
        ("lora", "ddp"),
        ("lora", "fsdp2"),
        ("qwen3_5_moe", "fsdp2"),
        pytest.param("deepseek_v4", "zero3", marks=[pytest.mark.extras, pytest.mark.exhaustive]),
        pytest.param("lora", "zero2", marks=pytest.mark.extras),
        pytest.param("lora", "zero3", marks=pytest.mark.extras),
        pytest.param("qwen3_5_moe", "zero3", marks=[pytest.mark.extras, pytest.mark.exhaustive]),
    ],
)
def test_uneven_replicas_roll_out_between_exact_training_steps(ranks, model_type, wrapper):
    is_lora = model_type == "lora"
    model = with_lora(tiny(), target_modules=["q_proj", "v_proj", "lm_head"]) if is_lora else tiny(model_type)
    documents = mixed_prompts(model_type)
    # One replica has images and the other none, then no prompt. Both make several rounds, and stop unevenly.
    calls = [(documents[:2] + documents[3:4], documents[2:3]), ([], documents[3:5])]
    options = {"num_samples": 2, "max_batch_size": 2, "max_new_tokens": 3}
    options["stop_tokens"] = range(0, model.config.get_text_config().vocab_size, 2)
    options["suppress_tokens"] = placeholders(model)
    trained = [documents[:2], documents[3:5]]
    batches = [collate(part)[0] for part in trained]

    results = ranks(sp=2, dp=2).run(_train_and_roll, model, wrapper, calls, batches, options)
    expected = reference_step(model, trained[0] + trained[1])
    for step in results[0][1]:
        assert_same_step(step, expected)
    for replica in range(2):
        for replicas, samples in zip(calls, results[2 * replica][0], strict=True):
            assert_stock_log_probs(model, replicas[replica], samples)
            assert_same_samples(samples, ranks().run(roll_out_on_ranks, model, replicas[replica], **options)[0][0])
    assert len({len(tokens) for group in tokens_of(results[0][0][0]) for tokens in group}) > 1


def _after_a_recorded_trace(mesh, model, documents):
    model, batch = parallel(mesh, model), to_device(collate(documents)[0], mesh.device)
    with _wrapped(mesh, model, "zero3") as (engine, backward):
        for _ in range(4):
            backward(engine(**batch).loss)
        assert engine.optimizer.parameter_offload.param_coordinator.is_complete_trace()
        samples, _ = roll_out(model, documents, max_new_tokens=1)
        loss = engine(**batch).loss
        return samples, (loss.item(), backward(loss))


@pytest.mark.slow
@pytest.mark.extras
def test_zero3_prefetching_by_a_training_trace_survives_a_rollout(ranks):
    model, documents = tiny(), make_documents([7])
    samples, step = ranks(sp=2).run(_after_a_recorded_trace, model, documents)[0]
    assert_stock_log_probs(model, documents, samples)
    assert_same_step(step, reference_step(model, documents))


def _one_replica_differs(mesh, model, wrapper, documents, longer):
    model, is_first = parallel(mesh, model), mesh.dp_rank == 0
    with _wrapped(mesh, model, wrapper):
        error = raised_by(roll_out, model, documents, max_new_tokens=2 if is_first else 0)
        handoffs = prefill(model, **arguments_of(documents if is_first else []), weights_version=0)
        options = {"handoffs": handoffs, "weights_version": 0, "reuse_prefix": True} if is_first else {}
        return error, *roll_out(model, longer, max_new_tokens=2, **options)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["fsdp2", pytest.param("zero3", marks=pytest.mark.extras)])
def test_sharded_weights_keep_step_when_one_replica_has_a_bad_argument_or_a_handoff(ranks, wrapper):
    model, documents = tiny(), make_documents([7])
    longer = [continued(documents[0], [5, 6, 7])]
    results = ranks(dp=2).run(_one_replica_differs, model, wrapper, documents, longer)
    for error, samples, _ in results:
        assert error.startswith("BatchError") and "max_new_tokens must be" in error
        assert_stock_log_probs(model, longer, samples)
    assert [counters.reused_tokens for _, _, counters in results] == [6, 0]


def _only_the_first_replica(mesh, model, documents):
    model = DistributedDataParallel(parallel(mesh, model))
    return roll_out(model, documents)[0] if mesh.dp_rank == 0 else None


def test_with_unsharded_weights_a_replica_needs_no_other(ranks):
    model, documents = tiny(), make_documents([7])
    assert_stock_log_probs(model, documents, ranks(dp=2).run(_only_the_first_replica, model, documents)[0])


def _with_dropout(mesh, model, documents):
    model = parallel(mesh, model)
    model.get_input_embeddings().eval()
    modes, random_state = [module.training for module in model.modules()], torch.get_rng_state()
    samples, _ = roll_out(model, documents)
    raised_by(roll_out, model, documents, top_k=0)
    assert modes == [module.training for module in model.modules()]
    assert torch.equal(torch.get_rng_state(), random_state)
    return samples


def test_a_rollout_has_no_dropout_and_leaves_modes_and_random_state_alone(ranks):
    model, documents = tiny("gpt2", attn_pdrop=0.5, resid_pdrop=0.5), make_documents([7, 1])
    assert_stock_log_probs(model, documents, ranks(sp=2).run(_with_dropout, model, documents)[0])


def _adapter_on_and_off(mesh, model, documents):
    with parallel(mesh, model).disable_adapter():
        without = roll_out(model, documents)[0]
    return roll_out(model, documents)[0], without


@pytest.mark.slow
def test_lora_and_saved_layers_of_a_hybrid_can_be_on_or_off(ranks):
    base, documents = tiny("qwen3_5_text"), make_documents([11, 1])
    targets = ["in_proj_qkv", "q_proj", "lm_head"]
    model = with_lora(copy.deepcopy(base), target_modules=targets, modules_to_save=["layers.2.linear_attn.norm"])
    randomise(model, only="modules_to_save")
    adapted, without = ranks(sp=2).run(_adapter_on_and_off, model, documents)[0]
    assert_stock_log_probs(model, documents, adapted)
    assert_stock_log_probs(base, documents, without)


def _in_bf16(mesh, model, documents, precision):
    model, dtypes = parallel(mesh, model), set()
    if precision == "weights":
        model.bfloat16()
    else:  # as accelerate's prepare does it
        autocast = torch.autocast(mesh.device.type, torch.bfloat16)
        model.forward = convert_outputs_to_fp32(autocast(model.forward.__func__)).__get__(model)
    projection = next(model.get_decoder().layers[1].self_attn.children())
    with projection.register_forward_hook(lambda *call: dtypes.add(call[2].dtype)):
        samples, _ = roll_out(model, documents, num_samples=8)
    assert dtypes == {torch.bfloat16}
    return samples


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["weights", "autocast"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text", "deepseek_v4"])
@torch.no_grad()
def test_bf16_errs_no_more_than_the_stock_model(ranks, model_type, precision):
    model = tiny(model_type, **(V4_WITHOUT_CHOICES if model_type == "deepseek_v4" else {}))
    documents = make_documents([30, 9, 2])
    samples = ranks(sp=2).run(_in_bf16, model, documents, precision)[0]

    def stock(model):
        pairs = [(document, one) for document, group in zip(documents, samples, strict=True) for one in group]
        return torch.cat([document_statistics(model, continued(d, one.tokens))[0][len(d) - 1 : -1] for d, one in pairs])

    exact = stock(model)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        rounded = stock(model.bfloat16() if precision == "weights" else model)
    assert (torch.tensor(log_probs_of(samples)) - exact).norm() <= 1.5 * (rounded - exact).norm()


class _Own(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch).loss


def _in_a_wrapper(mesh, model, documents, wrapper):
    graphs, model = [], parallel(mesh, model)
    options = {"backend": lambda graph, inputs: graphs.append(graph) or graph}
    if wrapper == "compiled layers":
        for layer in model.model.layers:
            layer.compile(**options)
    else:
        model = _Own(model) if wrapper == "own" else torch.compile(model, **options)
    everyone = init_device_mesh(mesh.device.type, (mesh.world_size,))
    model = fully_shard(model, mesh=everyone) if wrapper == "sharded" else DistributedDataParallel(model)
    return roll_out(model, documents, max_new_tokens=2)[0], len(graphs)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["compiled", "compiled layers", "sharded", "own"])
def test_a_compiled_or_wrapped_model_rolls_out_without_compiling(ranks, wrapper):
    model, documents = tiny(), make_documents([7])
    samples, graphs = ranks().run(_in_a_wrapper, model, documents, wrapper)[0]
    assert graphs == 0
    assert_stock_log_probs(model, documents, samples)


def _fails_in_the_head(mesh, model, documents, wrapper):
    """With unsharded weights one rank runs out of memory. With shards, the logits are not finite."""

    def spoil(head, inputs, logits):
        if wrapper == "ddp" and mesh.sp_rank == 0:
            raise torch.OutOfMemoryError("out of memory")
        return logits * torch.nan if wrapper == "fsdp2" else logits

    with _wrapped(mesh, parallel(mesh, model), wrapper):
        with model.lm_head.register_forward_hook(spoil):
            error = raised_by(roll_out, model, documents, num_samples=2)
        return error, {type(weight).__name__ for weight in model.parameters()}, roll_out(model, documents)[0]


@pytest.mark.parametrize(
    ("wrapper", "message", "kind"), [("ddp", "out of memory", "Parameter"), ("fsdp2", "not finite", "DTensor")]
)
def test_an_error_in_decoding_reaches_the_group_and_leaves_no_weight_gathered(ranks, wrapper, message, kind):
    model, documents = tiny(), make_documents([7])
    for error, kinds, samples in ranks(sp=2).run(_fails_in_the_head, model, documents, wrapper):
        assert message in error
        assert kinds == {kind}
        assert_stock_log_probs(model, documents, samples)


def _different_calls(mesh, model, documents):
    with _wrapped(mesh, parallel(mesh, model), "fsdp2"):
        if mesh.dp_rank:
            return raised_by(roll_out, model, documents)
        return raised_by(prefill, model, **arguments_of(documents), weights_version=0)


def test_replicas_that_share_weights_must_make_the_same_call(ranks):
    for error in ranks(dp=2).run(_different_calls, tiny(), make_documents([7])):
        assert "called generate and others prefill" in error


def _refusals(mesh, documents):
    sharded = fully_shard(_Own(parallel(mesh, tiny())), mesh=init_device_mesh(mesh.device.type, (1,)))
    return raised_by(roll_out, sharded, documents), raised_by(roll_out, parallel(mesh, classifier()), documents)


def test_a_model_that_cannot_be_called_for_tokens_is_refused(ranks):
    ((own_root, no_tokens),) = ranks().run(_refusals, make_documents([7]))
    assert "Apply fully_shard to the transformers model" in own_root
    assert "predicts no tokens" in no_tokens
