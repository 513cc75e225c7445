# Eight GPUs of one machine, each with all the weights. For another count, pass --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: bf16
use_cpu: false
