"""A hook that changes a shard is refused on every rank, unless it is declared token-wise. One that observes is free."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as all_modules
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations.neftune import activate_neftune

import seqshard
from tests.patches.checks.test_late_changes import ENTRIES, assert_refused, call
from tests.support.batches import collate, make_documents, to_device
from tests.support.methods import classifier
from tests.support.models import tiny
from tests.support.reference import reference_step
from tests.support.samples import mixed_samples
from tests.support.sharding import SHARDINGS, fsdp_steps
from tests.support.simulated_cuda import counted
from tests.support.stages import staged_trainer
from tests.support.steps import (
    assert_close,
    assert_matches_reference,
    assert_same_step,
    averaged_gradients,
    checkpointed,
    raised_by,
)

DOCUMENTS = make_documents([9, 8])
BATCH = collate(DOCUMENTS)[0]
MLP = "model.layers.1.mlp"


def without_first(states):
    return torch.cat([0 * states[..., :1, :], states[..., 1:, :]], -2)


def edit_output(module, args, output):
    return without_first(output)


def edit_in_place(module, args, output):
    output[:, 0] = 0


def edit_data(module, args, output):
    output.data[:, 0] = 0


def set_data(module, args, output):
    output.data = without_first(output.data)


def edit_keywords(module, args, kwargs):
    kwargs["hidden_states"] = without_first(kwargs["hidden_states"])


def edit_gradient(module, args, output):
    if output.requires_grad:
        output.register_hook(without_first)


def only_on(target, hook, module, *arguments):
    return hook(module, *arguments) if module is target else None


def add_hook(model, how):
    layer = model.model.layers[1]
    mlp = layer.mlp
    match how:
        case "output":
            return mlp.register_forward_hook(edit_output)
        case "shape":
            return mlp.register_forward_hook(lambda _, __, output: output[:, :2])
        case "in place":
            return mlp.register_forward_hook(edit_in_place)
        case "through data":
            return mlp.register_forward_hook(edit_data)
        case "new data":
            return mlp.register_forward_hook(set_data)
        case "input":
            return mlp.register_forward_pre_hook(lambda _, args: without_first(args[0]))
        case "keywords":
            return layer.self_attn.register_forward_pre_hook(edit_keywords, with_kwargs=True)
        case "output with keywords":
            return mlp.register_forward_hook(lambda *given: without_first(given[-1]), with_kwargs=True)
        case "global":
            return all_modules.register_module_forward_hook(partial(only_on, mlp, edit_output))
        case "global input":
            hook = partial(only_on, mlp, lambda _, args: without_first(args[0]))
            return all_modules.register_module_forward_pre_hook(hook)
        case "head's input":
            return model.lm_head.register_forward_pre_hook(lambda _, args: without_first(args[0]))
        case "backward":
            return mlp.register_full_backward_hook(lambda _, inputs, __: (without_first(inputs[0]),))
        case "legacy backward":
            return mlp.act_fn.register_backward_hook(lambda _, inputs, __: (without_first(inputs[0]),))
        case "before backward":
            return mlp.register_full_backward_pre_hook(lambda _, outputs: (without_first(outputs[0]),))
        case "tensor's gradient":
            return mlp.register_forward_hook(edit_gradient)


IN_FORWARD = ["output", "shape", "in place", "through data", "new data", "input", "keywords", "output with keywords"]
IN_FORWARD += ["global", "global input", "head's input"]
IN_BACKWARD = ["backward", "legacy backward", "before backward", "tensor's gradient"]


def step(model, batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return loss.item(), averaged_gradients(getattr(model, "module", model))


def refusal_then_step(mesh, model, how, reentrant=None):
    """The hook comes after the first step, on the last rank alone. Training goes on once it is gone."""
    model, batch = seqshard.parallelize(model.to(mesh.device), mesh), to_device(BATCH, mesh.device)
    model = model if reentrant is None else checkpointed(model, reentrant)
    wrapped = DistributedDataParallel(model) if how in IN_BACKWARD else model
    step(wrapped, batch)
    with add_hook(model, how) if dist.get_rank() == mesh.world_size - 1 else nullcontext():
        error = raised_by(wrapped(**batch).loss.backward) if how in IN_BACKWARD else raised_by(wrapped, **batch)
    return error, step(wrapped, batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "reentrant", "dp"),
    [
        *((how, None, 1) for how in IN_FORWARD + IN_BACKWARD),
        *((how, reentrant, 1) for how in IN_BACKWARD for reentrant in (False, True)),
        ("output", None, 2),
        ("backward", None, 2),
    ],
)
def test_a_hook_that_edits_on_one_rank_is_refused_on_all(ranks, how, reentrant, dp):
    errors, steps = zip(*ranks(2, dp).run(refusal_then_step, tiny(), how, reentrant), strict=True)
    assert_refused(errors, "changed what it was given, but it sees only this rank's shard")
    assert errors[0].startswith(f"UnsupportedModelError: On rank {2 * dp - 1}: The ")
    assert_same_step(steps[0], reference_step(tiny(), DOCUMENTS))


def edit_ninth_if_there(module, args, output):
    if output.shape[1] > 8:
        output[:, 8] = 0


def edit_ninth(module, args, output):
    output[:, 8] = 0


def refusal_of_hook(mesh, model, name, hook, entry="loss", batch=BATCH, context=nullcontext):
    model.get_submodule(name).register_forward_hook(hook)
    seqshard.parallelize(model.to(mesh.device), mesh)
    with context():
        return raised_by(call, entry, model, to_device(batch, mesh.device))


@pytest.mark.parametrize("hook", [edit_ninth_if_there, edit_ninth])
def test_so_is_one_whose_position_only_the_longer_shard_has(ranks, hook):
    assert_refused(ranks(sp=2).run(refusal_of_hook, tiny(), MLP, hook), f"{hook.__name__} on {MLP} (LlamaMLP)")


def run_out_of_memory(module, args, output):
    raise torch.OutOfMemoryError("CUDA out of memory. Try setting max_split_size_mb.")


def test_any_other_error_of_a_hook_stays_its_own(ranks):
    assert ranks().run(refusal_of_hook, tiny(), MLP, run_out_of_memory)[0].startswith("OutOfMemoryError")


@pytest.mark.parametrize("entry", ENTRIES)
def test_every_way_into_the_model_refuses_it(ranks, entry):
    model = classifier() if entry == "classifier" else tiny()
    errors = ranks(sp=2).run(refusal_of_hook, model, MLP, edit_in_place, entry, context=torch.inference_mode)
    assert_refused(errors, "register seqshard.token_wise(hook)")


def test_a_hook_in_a_vision_encoder_is_refused(ranks):
    batch = collate(mixed_samples("qwen2_vl")[:1])[0]
    errors = ranks(sp=2).run(refusal_of_hook, tiny("qwen2_vl"), "model.visual.merger", edit_output, batch=batch)
    assert_refused(errors, "model.visual.merger")


def refusal_under_fsdp(mesh, model):
    if mesh.sp_rank:
        add_hook(model, "output")
    return raised_by(fsdp_steps, mesh, model, [[BATCH]])


def test_ranks_with_sharded_weights_keep_step_until_they_refuse(ranks):
    assert_refused(ranks(sp=2).run(refusal_under_fsdp, tiny()), "edit_output")


def refusal_of_training(mesh, model, folder, how):
    add_hook(model, how) if dist.get_rank() == mesh.stage_size - 1 else None
    trainer = staged_trainer(mesh, model, folder, ranges=[(0, 2), (2, 3)] if mesh.pp_size > 1 else None)
    before = copy.deepcopy(model.to(mesh.device).state_dict())
    error = raised_by(trainer.train)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    return error


@pytest.mark.slow
@pytest.mark.parametrize("how", ["output", "backward"])
@pytest.mark.parametrize("pp", [1, 2])
def test_a_trainer_refuses_before_its_first_optimizer_step(ranks, tmp_path, pp, how):
    errors = ranks(sp=2, pp=pp).run(refusal_of_training, tiny(num_hidden_layers=3), tmp_path, how)
    assert_refused(errors, f"on {MLP} (LlamaMLP) changed")


def refusal_of_neftune(mesh, model):
    activate_neftune(seqshard.parallelize(model.to(mesh.device), mesh).train(), 5)
    error = raised_by(model, **to_device(BATCH, mesh.device))
    assert model.eval()(**to_device(BATCH, mesh.device)).loss.isfinite(), "it adds no noise to an evaluation"
    return error


def test_neftune_is_refused_for_its_own_reason(ranks):
    assert_refused(ranks(sp=2).run(refusal_of_neftune, tiny()), "NEFTune scales its noise")


def halved(module, args, output, factor=0.5):
    return output * factor


@seqshard.token_wise
def decorated(module, args, output):
    output.mul_(0.5)


class Steering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("vector", torch.linspace(-1, 1, 48))

    def add(self, module, args, output):
        return output + self.vector

    @seqshard.token_wise
    def subtract(self, module, args, output):
        return output - self.vector


def halved_gradient(module, outputs):
    return (outputs[0] / 2,)


def with_declared_hook(kind):
    model = tiny()
    model.steering, mlp = Steering(), model.get_submodule(MLP)
    if kind == "backward":
        mlp.register_full_backward_pre_hook(seqshard.token_wise(halved_gradient))
        return model
    hooks = {
        "function": seqshard.token_wise(halved),
        "decorated function": decorated,
        "partial": seqshard.token_wise(partial(halved, factor=3)),
        "partial of a declared function": partial(seqshard.token_wise(halved), factor=3),
        "method": seqshard.token_wise(model.steering.add),
        "decorated method": model.steering.subtract,
    }
    mlp.register_forward_hook(hooks[kind])
    return model


def copied_twice(model):
    clone = copy.deepcopy(model)
    model.steering.vector.zero_()
    return checkpointed(pickle.loads(pickle.dumps(clone)), reentrant=False)


@pytest.mark.parametrize(
    "kind",
    [
        "function",
        "decorated function",
        "partial",
        "partial of a declared function",
        "method",
        "decorated method",
        "backward",
    ],
)
@pytest.mark.slow
def test_a_declared_hook_is_exact_also_in_a_copy(ranks, kind):
    expected = reference_step(with_declared_hook(kind), DOCUMENTS)
    with pytest.raises(AssertionError):
        assert_same_step(expected, reference_step(tiny(), DOCUMENTS))
    assert_matches_reference(ranks(sp=2), with_declared_hook(kind), DOCUMENTS, expected=expected, prepare=copied_twice)


def test_only_a_callable_can_be_declared():
    with pytest.raises(TypeError, match="the hook itself, not a RemovableHandle"):
        seqshard.token_wise(nn.Identity().register_forward_hook(halved))


def refusal_of_a_declared_hook_on_the_head(mesh, model):
    seqshard.parallelize(model.to(mesh.device), mesh)(**to_device(BATCH, mesh.device))
    with all_modules.register_module_forward_hook(seqshard.token_wise(partial(only_on, model.lm_head, halved))):
        return raised_by(model, **to_device(BATCH, mesh.device))


def test_no_declaration_lets_a_hook_edit_the_loss_in_the_place_of_logits(ranks):
    assert_refused(ranks(sp=2).run(refusal_of_a_declared_hook_on_the_head, tiny()), "builds no logits to give it")


def observe(module, args, output):
    module.seen = output.detach().clone().mul_(2)
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient)
    return output


def same_arguments(module, args, kwargs):
    return tuple(args), dict(kwargs)


def same_gradients(module, inputs, outputs):
    return inputs


def require_gradient(module, args, output):
    output.requires_grad_(True)


def observed(model):
    layer = model.model.layers[1]
    layer.mlp.register_forward_hook(observe)
    layer.self_attn.register_forward_pre_hook(same_arguments, with_kwargs=True)
    layer.mlp.register_full_backward_hook(same_gradients)
    model.get_input_embeddings().register_forward_hook(require_gradient)
    return model


def observed_steps(mesh, model, steps):
    results = steps(mesh, observed(model) if mesh.sp_rank else model, [[BATCH]] * 2)
    mlp = model.get_submodule(MLP)
    assert hasattr(mlp, "seen") == (observe in mlp._forward_hooks.values()) == bool(mesh.sp_rank)
    return results[-1]


@pytest.mark.parametrize("steps", [SHARDINGS[name] for name in ("ddp", "fsdp2", "zero3")])
def test_hooks_that_observe_are_free_even_on_one_rank(ranks, steps):
    assert_same_step(ranks(sp=2).run(observed_steps, tiny(), steps)[0], reference_step(tiny(), DOCUMENTS))


def steps_with_a_passing_observer(mesh, model):
    """As `wandb.watch` traces a graph: on one rank, with hooks that remove themselves."""
    if mesh.sp_rank:
        handle = model.lm_head.register_forward_hook(lambda *_: handle.remove())
    return fsdp_steps(mesh, model, [[BATCH]] * 2)[-1]


def test_so_is_one_that_leaves_the_sharded_head_of_one_rank(ranks):
    model = tiny(tie_word_embeddings=False)
    assert_same_step(ranks(sp=2).run(steps_with_a_passing_observer, model)[0], reference_step(model, DOCUMENTS))


def compiled_refusal(mesh, model):
    torch.compiler.reset()
    batch = to_device(BATCH, mesh.device)
    seqshard.compile_layers(seqshard.parallelize(model.to(mesh.device), mesh), backend="eager")
    with model.get_submodule(MLP).up_proj.register_forward_hook(observe):
        result = step(model, batch)
    with add_hook(model, "in place"):
        return raised_by(model, **batch), result


@pytest.mark.slow
def test_hooks_in_compiled_layers_are_told_apart(ranks):
    ((error, result),) = ranks().run(compiled_refusal, tiny())
    assert_refused([error], "edit_in_place")
    assert_same_step(result, reference_step(tiny(), DOCUMENTS))


def edit_hidden_states(module, args, output):
    output.last_hidden_state = without_first(output.last_hidden_state)


def edit_logits(module, args, output):
    output.logits = without_first(output.logits)


def output_with_hook(mesh, model, name, hook, entry):
    model.to(mesh.device).get_submodule(name).register_forward_hook(hook)
    batch = to_device(collate(DOCUMENTS[:1])[0], mesh.device)
    expected = call(entry, model, batch)
    assert_close(call(entry, seqshard.parallelize(model, mesh), batch), expected)


@pytest.mark.parametrize(
    ("name", "hook", "entry"),
    [("", edit_logits, "logits"), ("lm_head", edit_output, "logits"), ("model", edit_hidden_states, "backbone")],
)
def test_a_hook_that_sees_the_full_batch_may_edit_it(ranks, name, hook, entry):
    ranks(sp=2).run(output_with_hook, tiny(), name, hook, entry)


def test_the_backbone_sees_a_shard_when_the_model_calls_it(ranks):
    assert_refused(ranks(sp=2).run(refusal_of_hook, tiny(), "model", edit_hidden_states), "on model (LlamaModel)")


def syncs_as_hooks_come(mesh, model):
    model = seqshard.parallelize(model.to(mesh.device), mesh, loss_backend="torch")
    batch = to_device(BATCH, mesh.device)

    def syncs():
        with counted() as counts:
            model(**batch).loss.backward()
        return counts.syncs.total()

    syncs()
    plain = syncs()
    model.enable_input_require_grads()
    model(**batch, output_hidden_states=True)
    model.get_submodule(MLP).register_forward_hook(decorated)
    trusted = syncs()
    model.get_submodule(MLP).register_forward_hook(observe)
    return trusted - plain, syncs() - plain


@pytest.mark.slow
def test_only_an_undeclared_hook_of_a_user_costs_host_syncs(cuda_ranks):
    assert cuda_ranks(sp=2).run(syncs_as_hooks_come, tiny()) == [(0, 2)] * 2


def profiled_step(mesh, model):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    with FlopCounterMode(display=False) if mesh.sp_rank else nullcontext():
        return step(model, to_device(BATCH, mesh.device))


def test_torchs_own_global_hooks_are_free(ranks):
    assert_same_step(ranks(sp=2).run(profiled_step, tiny())[0], reference_step(tiny(), DOCUMENTS))
