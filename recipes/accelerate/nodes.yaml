# FSDP2 over two machines of eight GPUs. Launch it on each, with --machine_rank and --main_process_ip: docs/scaling.md.
# For other counts, pass --num_machines and --num_processes, which counts the ranks of all machines.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
main_process_port: 29500
# These give each machine a run of neighbouring ranks, in the order of --machine_rank.
rdzv_backend: static
same_network: true
mixed_precision: bf16
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: true
  fsdp_offload_params: false
