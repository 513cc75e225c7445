"""The stock model with its routers forced to given experts, in two ways that owe nothing to the product's."""

from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.reference import document_statistics


def _normalised(weights):
    return weights / weights.sum(1, keepdim=True)


# From each model's report: the weights of the `chosen` experts.
GATES = {
    "qwen3_moe": lambda config, logits, chosen: logits.softmax(1).gather(1, chosen),
    "mixtral": lambda config, logits, chosen: logits.gather(1, chosen).softmax(1),
    "gpt_oss": lambda config, logits, chosen: logits.gather(1, chosen).softmax(1),
    "deepseek_v2": lambda config, logits, chosen: logits.softmax(1).gather(1, chosen) * config.routed_scaling_factor,
    "deepseek_v3": lambda config, logits, chosen: (
        _normalised(logits.sigmoid().gather(1, chosen)) * config.routed_scaling_factor
    ),
}


def routers_of(model):
    """DeepSeek-V4's hash routers and ERNIE's for images choose nothing here, nor does a vision encoder's."""
    names = ("TopKRouter", "TopkRouter", "TokenChoiceRouter", "DbrxRouter", "MoEV1Gate", "TextRouter", "Llama4Router")
    return [
        module
        for name, module in model.named_modules()
        if type(module).__name__.endswith((*names, "ZayaRouter")) and "vision" not in name and "visual" not in name
    ]


@torch.no_grad()
def shake_routers(model):
    """As training would, only more."""
    generator = torch.Generator().manual_seed(1)
    for weight in (weight for router in routers_of(model) for weight in router.parameters() if weight.ndim == 2):
        weight += torch.randn(weight.shape, generator=generator).to(weight) * weight.std()
    return model


def stock_choices(model, document):
    """[tokens, routed layers, top k], in ascending order."""
    chosen = []
    with ExitStack() as stack, torch.no_grad():
        for router in routers_of(model):
            stack.enter_context(router.register_forward_hook(lambda _, __, result: chosen.append(result[2])))
        document_statistics(model, document)
    return torch.stack(chosen, 1).sort().values


@contextmanager
def forced_by_hand(model, experts_of):
    """`experts_of` gives a document's [tokens, routed layers, top k] by its ids. With -1, the router chooses."""
    present = []

    def force(layer, router, inputs, result):
        given = present[-1][:, layer].long()
        chosen = torch.where(given < 0, result[2], given)
        return result[0], GATES[model.config.model_type](model.config, result[0], chosen), chosen

    def note(_, args, kwargs):
        present.append(experts_of(tuple(kwargs["input_ids"][0].tolist())))

    with ExitStack() as stack:
        stack.enter_context(model.register_forward_pre_hook(note, with_kwargs=True))
        for layer, router in enumerate(routers_of(model)):
            stack.enter_context(router.register_forward_hook(partial(force, layer), prepend=True))
        yield


class ForcedOperator(TorchDispatchMode):
    """For any family, on one document. Below autograd, it answers the last top-k of each block of experts."""

    def __init__(self, model, document, experts):
        super().__init__()
        self.model, self.experts, self.exits = model, None, ExitStack()
        self.layer, self.calls, self.last = None, 0, {}
        with self, torch.no_grad():  # to count the calls
            document_statistics(model, document)
        self.experts = experts.long()

    def __enter__(self):
        routers = routers_of(self.model)
        for layer, router in enumerate(routers):
            if type(router).__name__ == "DbrxRouter":  # its block takes the top-k
                router = next(one for one in self.model.modules() if router in one.children())
            self.exits.enter_context(router.register_forward_pre_hook(partial(self._enter_layer, layer)))
            self.exits.enter_context(router.register_forward_hook(partial(self._enter_layer, None)))
        return super().__enter__()

    def __exit__(self, *details):
        self.exits.close()
        return super().__exit__(*details)

    def _enter_layer(self, layer, *_):
        self.layer, self.calls = layer, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is not torch.ops.aten.topk.default or self.layer is None:
            return result
        self.calls += 1
        if self.experts is None:
            self.last[self.layer] = self.calls
        elif self.calls == self.last[self.layer]:
            given = self.experts[:, self.layer].reshape(result[1].shape)
            chosen = torch.where(given < 0, result[1], given)
            return args[0].gather(-1, chosen), chosen
        return result


class BalancedByHand:
    """The DeepSeek-V3 report's update on a stock model, from its forwards with gradients."""

    def __init__(self, model, rate):
        self.rate, self.chosen = rate, {router: [] for router in routers_of(model)}
        for router in self.chosen:
            router.register_forward_hook(self._note)
        tensors = model.state_dict(keep_vars=True).items()
        self.biases = {name: one for name, one in tensors if is_bias(name) and "original_module" not in name}
        for bias in self.biases.values():
            bias.requires_grad_(False)

    def _note(self, router, inputs, result):
        if torch.is_grad_enabled():
            self.chosen[router].append(result[2].flatten())

    def step(self):
        used = [chosen for chosen in self.chosen.values() if chosen]
        for bias, chosen in zip(self.biases.values(), used, strict=True):
            load = torch.cat(chosen).bincount(minlength=bias.numel()).double()
            bias += self.rate * torch.sign(load.mean() - load).float()
            chosen.clear()


def is_bias(name):
    return name.endswith(("e_score_correction_bias", "expert_bias"))
