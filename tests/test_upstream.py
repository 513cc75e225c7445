"""What seqshard relies on within other libraries, so that a rename there fails here.

An override whose parent is renamed never runs, and `getattr(x, "_name", default)` gives the default, both without an
error. Each table is compared with a scan of the package and with the installed libraries. Prefer a public API to a
new entry.
"""

from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.support import upstream

# The module or class that has them -> private names -> why no public API serves.
PRIVATE_NAMES = {
    "torch": {
        "_C": "the module of those below",
        "_foreach_copy_ _foreach_mul_ _foreach_norm": "one launch for many tensors, and a norm in fp64",
    },
    "torch._C": {
        "_accelerator_setAllocatorSettings": "the environment variable is read only once",
        "DispatchKey": "tells which operators are made of others",
        "_DisableTorchDispatch _disabled_torch_function_impl DisableTorchFunctionSubclass": "for tensor subclasses",
    },
    "torch._C._distributed_c10d.Backend.Options": {"_timeout": "a group's timeout has a setter but no getter"},
    "torch.Tensor": {
        "_backward_hooks _post_accumulate_grad_hooks": "hooks can be added but not listed",
        "_base": "the tensor that a view is of, which a fake tensor's storage does not tell",
        "_make_subclass _make_wrapper_subclass": "the constructors of tensor subclasses",
    },
    "torch._ops.OpOverload": {"_schema": "tells which arguments an operator writes to"},
    "torch.autograd.Variable": {"_execution_engine": "runs a callback at the end of backward"},
    "torch.distributed.ProcessGroup": {"_device_types _get_backend": "the way to a group's timeout"},
    "torch.distributed.algorithms": {"_checkpoint": "the class of the wrapper that FSDP users put around layers"},
    "torch.distributed.distributed_c10d": {"_world": "lists the groups that other libraries have made"},
    "torch.distributed.fsdp._common_utils": {"_fsdp_flattened": "the only mark of a parameter that FSDP1 has sharded"},
    "torch.distributed.fsdp.FSDPModule": {"_get_fsdp_state": "a unit's settings have setters but no getters"},
    "torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState": {
        "_auto_reshard_after_forward _fsdp_param_group _fsdp_param_groups": "what a rollout changes, to put it back",
        "_mp_policy": "the dtype of gathered weights",
    },
    "torch.fx.experimental": {"_config": "turns off duck sizing, which would recompile"},
    "torch.nn.parallel.distributed": {"_ddp_params_and_buffers_to_ignore": "the only way to keep weights from DDP"},
    "torch.nn.parameter": {"_is_param": "the mark of a tensor subclass that is a Parameter"},
    "torch.nn.modules.module": {
        "_global_backward_hooks _global_backward_pre_hooks _global_forward_hooks _global_forward_pre_hooks": (
            "hooks can be added but not listed"
        ),
    },
    "torch.nn.modules.module.Module": {
        "_backward_hooks _backward_pre_hooks _forward_hooks _forward_pre_hooks": "hooks can be added but not listed",
        "_buffers _modules _parameters": "swapping an entry without checks, and a fast walk in each forward",
        "_call_impl _compiled_call_impl": "the call with hooks, beneath and within `compile`",
    },
    "torch.ops.aten": {
        "_efficient_attention_backward _efficient_attention_forward _flash_attention_backward _flash_attention_forward "
        "_scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward "
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward": (
            "the public functions hide the log-sum-exp, or take none in backward"
        ),
        "_grouped_mm _to_copy": "the operator that a dispatch mode sees",
    },
    "torch.utils": {"_python_dispatch _pytree": "`TorchDispatchMode` and pytrees have no public home"},
    "transformers.configuration_utils.PreTrainedConfig": {
        "_attn_implementation": "what attention modules look their function up by",
        "_commit_hash": "which revision of a Hub model was loaded",
        "_experts_implementation": "a layer has only its config, and the getter is the model's",
        "_name_or_path": "a key of the config's dict",
    },
    "transformers.distributed.expert_parallel": {"_is_expert_parallel": "the only mark of sharded experts"},
    "transformers.core_model_loading": {
        "_is_hf_initialized": "the only mark of a weight that was loaded",
        "_weight_conversions": "how a checkpoint's names map to the model's",
    },
    "transformers.integrations.deepspeed": {"_hf_deepspeed_config_weak_ref": "it can be unset, but not read back"},
    "transformers.integrations.moe": {"_grouped_mm": "it picks the grouped GEMM that this torch and device have"},
    "transformers.modeling_layers.GradientCheckpointingLayer": {
        "_gradient_checkpointing_func": "the one place that wraps a layer's recomputation",
    },
    "transformers.modeling_utils": {"_is_on_hf_mount": "tells where transformers itself maps no file"},
    "transformers.modeling_utils.PreTrainedModel": {
        "_can_record_outputs": "what to note in that registry for a class of FSDP2's",
        "_keep_in_fp32_modules": "the layers that transformers does not quantise",
        "_keys_to_ignore_on_save": "the weights that `save_pretrained` leaves out",
        "_load_pretrained_model": "the one place that has both the model and its files, before any is read",
        "_loss_function": "the property warns where none was set",
    },
    "transformers.utils.output_capturing": {"_CAN_RECORD_REGISTRY": "it goes by a class's name, which FSDP2 changes"},
    "transformers.trainer.Trainer": {
        "_get_collator_with_removed_columns _remove_unused_columns": "the parts of the stock loader that ours keeps",
        "_internal_call": "an argument of `save_model`, which Trainer passes by name",
        "_push_from_checkpoint _save": "the parts of the stock checkpoint that ours keeps",
        "_prepare_inputs": "moves and casts a batch as training does",
        "_signature_columns": "the dataset's columns that are kept",
        "_train_batch_size": "the batch size after `auto_find_batch_size`",
    },
    "transformers.training_args.TrainingArguments": {"_n_gpu": "`n_gpu` has no setter"},
    "peft.tuners.tuners_utils.BaseTunerLayer": {
        "_active_adapter": "`set_adapter` would also freeze the trained adapter, which FSDP2 remembers",
    },
    "trl.trainer.dpo_trainer.DPOTrainer": {
        "_precompute_model_hash": "which weights gave the precomputed log-probs",
        "_precompute_ref_logps": "it runs within `__init__`, and splits its data by rank",
    },
    "trl.trainer.kto_trainer.KTOTrainer": {
        "_precompute_model_hash _precompute_ref_logps": "as in DPOTrainer",
        "_prepare_dataset": "it pairs the KL term's completions by the batch size of one replica",
    },
    "accelerate.accelerator.Accelerator": {"_models _optimizers _schedulers": "what `prepare` has been given"},
    "accelerate.accelerator": {
        "_is_accelerate_prepared": "keeps `prepare` from sharding a loader again",
        "_original_forward": "the forward beneath autocast",
    },
    "accelerate.hooks": {"_hf_hook _old_forward": "a `device_map`'s hook, and the forward beneath it"},
    "accelerate.state.AcceleratorState": {"_shared_state": "constructing the state to read it would initialise it"},
    "accelerate.state.PartialState": {"_shared_state": "constructing the state to read it would initialise it"},
    "deepspeed.runtime.engine.DeepSpeedEngine": {"_config": "the clipping limit has no setter"},
    "deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3": {
        "_get_param_partition_rank _sub_group_optimizer": "this rank's optimizer state, without a gather",
        "_partition_all_parameters _reassign_or_swap_out_partitioned_parameters": "publishes loaded master weights",
        "_z3_optimizer": "the only mark of a parameter that an optimizer has taken",
    },
    "deepspeed.utils.mixed_precision_linkage": {"_hp_mapping": "which part of a parameter this rank optimizes"},
    "deepspeed.utils.z3_leaf_module": {"_z3_leaf": "its getter would import DeepSpeed"},
}
# Names that only some of the admitted versions have, with those that are known to. seqshard works without them.
ONLY_IN = {
    "_commit_hash": "transformers==5.17.*",
    "_is_expert_parallel": "transformers>=5.27",
    "_fsdp_param_groups": "torch>=2.14",
}

TRAINER = "transformers.trainer.Trainer"
USERS = None  # in the place of a caller: it is the user's code, or compiled code
# (The parent, the module or class that calls them) -> the methods that seqshard overrides -> why no hook serves.
OVERRIDES = {
    (TRAINER, USERS): {"predict train": "entry points"},
    (TRAINER, TRAINER): {
        "compute_loss create_accelerator_and_postprocess create_optimizer evaluate evaluation_loop floating_point_ops "
        "get_batch_samples get_eval_dataloader get_total_train_batch_size get_train_dataloader is_local_process_zero "
        "log num_examples push_to_hub save_model training_step": "public",
        "_clip_grad_norm _get_grad_norm": "the norm spans stages and shards, and no callback can supply it",
        "_evaluate": "tells an evaluation within training from a script's own",
        "_finalize_training": "it would prune checkpoints on its own terms before `on_train_end`",
        "_get_dataloader": "the one place that builds all three loaders, which accelerate must not shard by rank",
        "_init_training_state": "no hook sets where in the data a resumed run starts",
        "_load_best_model _load_from_checkpoint _load_rng_state _save_checkpoint": "our checkpoints resume on any mesh",
        "_maybe_log_save_evaluate": "runs after all callbacks have set their flags, also at the end of an epoch",
        "_move_model_to_device": "a pipeline stage moves only after it is cut out",
        "_prepare_for_training": "state is loaded between sharding and the first callback",
        "_prepare_input": "it would cast a video's times, and move pixels that another rank encodes",
        "_set_signature_columns_if_needed": "keeps the columns that the model takes as **kwargs",
        "_track_num_input_tokens": "it would count each token once for each SP rank",
    },
    ("transformers.trainer_callback.TrainerCallback", "transformers.trainer"): {
        "on_epoch_begin on_evaluate on_log on_optimizer_step on_prediction_step on_step_begin on_train_begin "
        "on_pre_optimizer_step on_step_end on_train_end": "public"
    },
    ("transformers.training_args.TrainingArguments", "transformers.training_args.TrainingArguments"): {
        "device": "public"
    },
    ("bitsandbytes.nn.modules.Linear8bitLt", USERS): {"forward": "public"},
    ("accelerate.scheduler.AcceleratedScheduler", USERS): {"step": "public"},
    ("transformers.integrations.finegrained_fp8.Fp8Dequantize", "transformers.integrations.finegrained_fp8"): {
        "_dequantize_one": "it takes no block size, and so misreads a weight whose last block is shorter",
    },
    ("torch.Tensor", USERS): {
        "data data_ptr device is_cpu is_cuda numpy pin_memory to tolist untyped_storage": "public"
    },
    ("torch.autograd.function.Function", USERS): {"backward forward": "public"},
    ("torch.nn.modules.module.Module", "torch.nn.modules.module.Module"): {"extra_repr forward": "public"},
    ("torch.optim.optimizer.Optimizer", USERS): {"load_state_dict state_dict step": "public"},
    ("torch.distributed.pipelining.stage.PipelineStage", "torch.distributed.pipelining.schedules"): {
        "backward_one_chunk clear_runtime_states forward_one_chunk get_bwd_recv_ops get_bwd_send_ops get_fwd_recv_ops "
        "get_fwd_send_ops perform_reduce_grad": "public",
        "_get_init_p2p_neighbors_ops _prepare_backward_infra _prepare_forward_infra": "every schedule calls them",
    },
    ("yaml.loader.SafeLoader", "yaml.constructor.SafeConstructor"): {"construct_mapping": "public"},
}
# Classes that take another library's calls without inheriting from its class.
STAND_INS = {"seqshard.parallel.pipeline._Stage": "torch.distributed.pipelining.PipelineStage"}
# The helpers in the module of one of TRL's trainers that the mixin replaces for a while.
_OF_MODELS = "add_fused_lm_head disable_gradient_checkpointing prepare_deepspeed prepare_fsdp use_adapter"
_OF_SAMPLING = f"{_OF_MODELS} shuffle_sequence_dict unwrap_model_for_generation"
TRL_HELPERS = {"dpo": _OF_MODELS, "kto": _OF_MODELS, "grpo": _OF_SAMPLING, "rloo": _OF_SAMPLING}
EXTRAS = ("bitsandbytes", "deepspeed", "liger_kernel", "trl")


def names_of(entries):
    return " ".join(entries).split()


def is_expected_here(name):
    wanted = Requirement(ONLY_IN[name]) if name in ONLY_IN else None
    return wanted is None or wanted.specifier.contains(metadata.version(wanted.name), prereleases=True)


@pytest.mark.slow
@pytest.mark.extras
def test_the_package_uses_exactly_the_listed_private_names():
    listed = {name for entries in PRIVATE_NAMES.values() for name in names_of(entries)}
    assert ONLY_IN.keys() <= listed
    listed |= {name for entries in OVERRIDES.values() for name in names_of(entries) if upstream.is_private(name)}
    used = upstream.private_names(listed, STAND_INS)
    assert {name: place for name, place in used.items() if name not in listed} == {}, "these are not listed"
    assert listed - used.keys() == set(), "these are no longer used"


@pytest.mark.parametrize(
    "owner", [pytest.param(one, marks=[pytest.mark.extras] if one.startswith(EXTRAS) else []) for one in PRIVATE_NAMES]
)
def test_each_private_name_exists_upstream(owner):
    expected = filter(is_expected_here, names_of(PRIVATE_NAMES[owner]))
    assert [name for name in expected if not upstream.exists(owner, name)] == []


@pytest.mark.extras
def test_exactly_the_listed_methods_override_a_parents():
    listed = {(parent, name) for (parent, _), entries in OVERRIDES.items() for name in names_of(entries)}
    found = upstream.overrides(STAND_INS)
    assert listed - found == set(), "the parent or seqshard no longer has these"
    assert found - listed == set(), "these are not listed"


@pytest.mark.parametrize(("parent", "caller"), [pair for pair in OVERRIDES if pair[1] is not USERS])
@pytest.mark.slow
def test_each_override_is_still_called_upstream(parent, caller):
    assert [name for name in names_of(OVERRIDES[parent, caller]) if not upstream.is_called(name, caller)] == []


@pytest.mark.extras
@pytest.mark.parametrize("method", TRL_HELPERS)
def test_trls_trainers_still_call_the_helpers_that_the_mixin_replaces(method):
    used = upstream.referred_to_in(upstream.source_of(f"trl.trainer.{method}_trainer"))
    assert set(TRL_HELPERS[method].split()) <= used
    assert "PartialState" in upstream.referred_to_in(upstream.source_of("accelerate.utils.operations.gather"))
