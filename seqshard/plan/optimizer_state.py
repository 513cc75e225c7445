"""The bytes of an optimizer's state for each weight, and which rank keeps them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from seqshard.parallel.balance import distribute_by_cost
from seqshard.plan.choices import PlanError
from seqshard.plan.weights import Weight, Weights, trained_of
from seqshard.recipe.schema import Recipe, train_arguments
from seqshard.trainer.optimizers.names import MUON

_ADAFACTOR = "adafactor"
# The tensors of state for each weight.
_IN_FP32 = {"adamw": 2, "adamw_torch": 2, "adamw_torch_fused": 2, "adagrad": 1, "rmsprop": 1, "sgd": 0}
_IN_FP32 |= {"paged_adamw_32bit": 2, "lion_32bit": 1, "paged_lion_32bit": 1}
_IN_8_BITS = {"adamw_8bit": 2, "adamw_bnb_8bit": 2, "paged_adamw_8bit": 2, "lion_8bit": 1, "paged_lion_8bit": 1}
# bitsandbytes keeps the state of smaller weights in fp32, and has an fp32 scale for each block.
_SMALLEST_IN_8_BITS, _BLOCK = 4096, 256


@dataclass(frozen=True)
class OptimizerState:
    name: str
    tensors: int
    """Of a weight's shape. Adafactor has smaller ones, and Muon one fewer for a matrix."""

    @classmethod
    def of(cls, recipe: Recipe) -> "OptimizerState":
        known, name = _IN_FP32 | _IN_8_BITS | {MUON: 2, _ADAFACTOR: 1}, recipe.train.optimizer_name
        if name not in known:
            raise PlanError(
                f"The size of {name}'s state is not known, so there is no plan. Plan with one of {', '.join(known)}."
            )
        if name not in ("sgd", "rmsprop"):
            return cls(name, known[name])
        pairs = (pair.split("=") for pair in train_arguments(recipe).get("optim_args", "").replace(" ", "").split(","))
        switched_on = {pair[0] for pair in pairs if pair[-1].lower().strip("0.") not in ("", "false", "no")}
        return cls(name, known[name] + len(switched_on & {"momentum", "centered"}))

    @property
    def needs_bitsandbytes(self) -> bool:
        return self.name.endswith(("_8bit", "_32bit"))

    @property
    def steps_split_experts(self) -> bool:
        return self.name != _ADAFACTOR and not self.needs_bitsandbytes

    def nbytes(self, weight: Weight) -> int:
        count = weight.elements
        if self.name == _ADAFACTOR and len(weight.shape) > 1:
            return 4 * (count // weight.shape[-1] + count // weight.shape[-2])
        if self._is_in_8_bits(weight):
            return self.tensors * (count + 4 * -(-count // _BLOCK))
        return 4 * count * (self.tensors - self._orthogonalises(weight))

    def size(self, weights: Weights) -> int:
        return sum(self.nbytes(one) * count for one, count in trained_of(weights).items())

    def needs_full(self, weight: Weight) -> bool:
        """Whether FSDP2's shard is not enough for a step, so that one rank gathers the weight and keeps its state."""
        if self._orthogonalises(weight):
            return len(weight.shape) == 2  # a shard of fused experts is whole experts
        return self.name == _ADAFACTOR or self._is_in_8_bits(weight)

    def owned_under_fsdp(self, weights: Weights) -> Weights:
        return Weights({one: count for one, count in trained_of(weights).items() if self.needs_full(one)})

    def scratch(self, weights: Weights) -> int:
        """An estimate of what a step takes for a moment: two fp32 copies of a weight, unless one kernel does it all."""
        largest = max((one.elements for one in trained_of(weights)), default=0)
        return 8 * largest if self.name in (MUON, _ADAFACTOR) else 0

    def of_fullest_owner(self, weights: Weights, ranks: int, beside: Callable[[Weight], int] = lambda _: 0) -> int:
        """The state of the weights that one of `ranks` steps for all, and what it keeps `beside` that for each."""
        loads = Counter[int]()
        for is_matrix in (True, False):
            alike = [one for one in trained_of(weights).elements() if self._orthogonalises(one) == is_matrix]
            costs = [one.elements * (min(one.shape[-2:]) if is_matrix else 1) for one in alike]
            for one, rank in zip(alike, distribute_by_cost(costs, ranks), strict=True):
                loads[ranks - 1 - rank if is_matrix else rank] += self.nbytes(one) + beside(one)
        return max(loads.values(), default=0)

    def _orthogonalises(self, weight: Weight) -> bool:
        return self.name == MUON and weight.is_hidden_matrix

    def _is_in_8_bits(self, weight: Weight) -> bool:
        """transformers keeps an embedding's state in fp32."""
        return self.name in _IN_8_BITS and weight.elements >= _SMALLEST_IN_8_BITS and not weight.is_embedding
