"""Training from preferences and rewards, on the loop of `seqshard.Trainer`.

preference.py has DPO and reward models. online.py has the step of GRPO and PPO, whose advantages and losses are in
grpo.py and ppo.py.
"""

__all__: list[str] = []
