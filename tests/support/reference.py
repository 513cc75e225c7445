"""The reference: the stock model in one process, on each document alone. Shares no code with seqshard."""

import copy
from contextlib import ExitStack
from typing import NamedTuple

import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

LOSS_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 5e-5
RECURRENT_TOLERANCE = 5e-4


def stock_inputs(model, document):
    inputs = {"input_ids": document.ids[None], **document.media}
    if model.config.model_type == "molmo2":  # it trains only with these
        inputs["mm_token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    if not model.config.model_type.startswith("glm4v") or not {"pixel_values", "pixel_values_videos"} <= inputs.keys():
        return inputs
    # The stock forward raises on an image and a video together, so its own parts are called one by one.
    kinds, embeds = inputs["mm_token_type_ids"], model.get_input_embeddings()(inputs["input_ids"])
    images = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
    videos = model.get_video_features(inputs["pixel_values_videos"], inputs["video_grid_thw"])
    for kind, output in enumerate((images, videos), 1):
        embeds = embeds.masked_scatter((kinds == kind)[..., None], torch.cat(output.pooler_output))
    return {"inputs_embeds": embeds, "position_ids": stock_positions(model, document)}


def stock_positions(model, document):
    """[3, 1, length]."""
    inputs = {"mm_token_type_ids": torch.zeros(1, len(document), dtype=torch.long), **document.media}
    return model.model.get_rope_index(document.ids[None], **inputs)[0]


def document_statistics(model, document, temperature=1.0):
    """Log-probs and entropy for each position, with 0 where there is no target, and the count of targets."""
    # transformers' own record of the routers would leave hooks on the model that cannot be sent to a rank.
    logits = model(**stock_inputs(model, document), use_cache=False, output_router_logits=False).logits[0]
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    all_log_probs = (logits / temperature).log_softmax(-1)
    targets = torch.cat([document.labels[1:], torch.tensor([-100])])
    counted = targets != -100
    log_probs = all_log_probs.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    entropy = -(all_log_probs.exp() * all_log_probs).sum(-1)
    return log_probs * counted, entropy * counted, int(counted.sum())


def token_accuracy(model, documents):
    hits = []
    for document in documents:
        guesses, targets = model(**stock_inputs(model, document)).logits[0, :-1].argmax(1), document.labels[1:]
        hits.append((guesses == targets)[targets != -100])
    return torch.cat(hits).double().mean().item()


class Losses(NamedTuple):
    summed: torch.Tensor
    targets: int
    balance: torch.Tensor
    load: torch.Tensor | None


def losses(model, documents):
    """The load-balancing loss is transformers' own function, of the router logits of all the documents together."""
    calls = {module: [] for module in model.modules() if type(module).__name__.lower().endswith("topkrouter")}
    with ExitStack() as stack:
        for router in calls:
            stack.enter_context(router.register_forward_hook(lambda module, _, result: calls[module].append(result)))
        statistics = [document_statistics(model, document) for document in documents]
    summed = sum((-log_probs.sum() for log_probs, _, _ in statistics), torch.zeros((), requires_grad=True))
    targets = sum(count for _, _, count in statistics)
    layers = [[torch.cat(part) for part in zip(*results, strict=True)] for results in calls.values() if results]
    if not layers:
        return Losses(summed, targets, torch.zeros(()), None)
    logits, _, chosen = zip(*layers, strict=True)
    experts = logits[0].shape[1]
    load = torch.stack([indices.flatten().bincount(minlength=experts) for indices in chosen])
    return Losses(summed, targets, load_balancing_loss_func(logits, experts, chosen[0].shape[1]), load)


def balance_coefficient(model):
    """Stock DeepSeek-V3 adds no load-balancing loss."""
    config = model.config.get_text_config()
    is_on = getattr(config, "output_router_logits", False) and config.model_type != "deepseek_v3"
    return config.router_aux_loss_coef if is_on else 0


def mean_loss(model, documents):
    summed, targets, balance, _ = losses(model, documents)
    return summed / max(targets, 1) + balance_coefficient(model) * balance


def reference_step(model, documents):
    model = copy.deepcopy(model)
    loss = mean_loss(model, documents)
    loss.backward()
    return loss.item(), gradients_of(model)


def stock_step(model, batch):
    """The stock model's own loss, for a batch whose meaning is whatever the stock model makes of it."""
    model = copy.deepcopy(model)
    loss = model(**batch).loss
    loss.backward()
    return loss.item(), gradients_of(model)


def gradients_of(model):
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_same_gradients(actual, expected):
    # parallelize freezes DeepSeek-V4's indexer, to which the stock model gives no gradient.
    frozen = {name for name in expected.keys() - actual.keys() if ".indexer." in name and not expected[name].any()}
    expected = {name: gradient for name, gradient in expected.items() if name not in frozen}
    assert actual.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    is_recurrent = any("linear_attn" in name or name.endswith("A_log") for name in expected)
    tolerance = RECURRENT_TOLERANCE if is_recurrent else GRADIENT_TOLERANCE
    for name, gradient in expected.items():
        # Some gradients are 0 in exact arithmetic (softmax ignores a key bias), and only rounding in fp32.
        if gradient.norm() <= 1e-6 * largest:
            assert actual[name].norm() <= 1e-6 * largest, f"{name} should be 0"
        else:
            error = relative_error(actual[name], gradient)
            assert error <= tolerance, f"{name} is off by {error:.1e}"
