"""What `Trainer` does in the place of TRL's `SFTTrainer`, when a class inherits from both. TRL is not imported."""

import inspect
from typing import Any

from torch import Tensor, nn

from seqshard.loss.scores import TokenScores
from seqshard.patches.routing import ROUTER_FLAG
from seqshard.patches.state import patch_of


def is_sft_trainer(cls: type) -> bool:
    return cls.__name__ == "SFTTrainer" and cls.__module__.partition(".")[0] == "trl"


def remove_fused_head(model: nn.Module) -> None:
    """TRL's calls the decoder directly, so every rank would gather the hidden states and run the whole head."""
    function = getattr(vars(model).get("forward"), "__func__", None)
    if not inspect.isfunction(function) or "fused_lm_head" not in function.__code__.co_varnames:
        return
    model.forward = inspect.getclosurevars(function).nonlocals["original_forward"]
    if getattr(model.forward, "__func__", None) is type(model).forward:
        del model.forward


class SFTSettings:
    """SFTConfig's loss and logs, from seqshard's head."""

    def __init__(self, trainer: Any, model: nn.Module) -> None:
        self._is_dft = trainer.args.loss_type == "dft"
        self._patch = patch_of(model)
        self.scores = TokenScores(trainer.mesh.device, with_entropy=True)
        self.arguments: dict[str, Any] = {"output_log_probs": True} if self._is_dft else {}
        if self._patch.has_routers:
            # TRL adds the balance loss whenever it has a coefficient, whatever the config's flag says.
            self.arguments[ROUTER_FLAG] = trainer.aux_loss_enabled
            model.router_aux_loss_coef = trainer.router_aux_loss_coef

    def loss(self, outputs: Any, num_items_in_batch: Tensor | int | None) -> Tensor:
        if not self._is_dft:
            return outputs.loss
        # Each token's loss is weighed by its probability. The balance loss stays as the model added it.
        weighed = -(outputs.log_probs * outputs.log_probs.detach().exp()).sum()
        balance = 0 if outputs.aux_loss is None else outputs.loss - outputs.language_loss
        return weighed * self._patch.mesh.dp_size / max(int(num_items_in_batch or 0), 1) + balance

    @staticmethod
    def logs(means: dict[str, float]) -> dict[str, float]:
        """`mean_scores`, by TRL's names."""
        return {"entropy": means["entropy"], "mean_token_accuracy": means["accuracy"]} if means else {}
