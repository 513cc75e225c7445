"""`Trainer` as a mixin of TRL's DPO, KTO, Reward, GRPO and RLOO trainers. TRL is not imported.

Every rank runs TRL's code as if it were the only process, on the micro-batch of all replicas. Only the calls of a model
are distributed. So whatever TRL makes of a batch, be it a sort, a quantile or KTO's KL term, is one process's.
"""
