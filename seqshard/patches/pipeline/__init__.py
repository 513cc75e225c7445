"""Pipeline parallelism: a model's layers, split into stages."""
