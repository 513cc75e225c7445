# Weights, gradients and optimizer state in shards over eight GPUs. For another count, pass --num_processes.
# It needs the deepspeed extra. Accumulation and clipping come from the recipe or the TrainingArguments.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
main_process_ip: 127.0.0.1
mixed_precision: bf16
use_cpu: false
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: none  # or cpu
  offload_param_device: none  # or cpu
  zero3_init_flag: true
  zero3_save_16bit_model: true  # for accelerator.get_state_dict, in a plain loop
