# Two ranks on a machine without a GPU.
# MULTI_GPU is right here: it is what makes accelerate start several processes. With MULTI_CPU it starts one.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
mixed_precision: "no"
use_cpu: false
