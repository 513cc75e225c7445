"""Under a drawn exchange, all that a forward can give belongs to the right token, and has the reference's gradient."""

import random

import pytest
import torch

import seqshard
from tests.patches.test_classifier import classifier
from tests.patches.test_objectives import KINDS, Case
from tests.patches.test_objectives_edges import with_value_head
from tests.properties.draws import draw_architecture, draw_document, draw_exchange, draw_forks, naming, seeds
from tests.properties.test_trees import draw_with_images
from tests.support.batches import FORMS, collate, make_documents, to_device
from tests.support.models import HYBRID_TYPES, tiny
from tests.support.reference import (
    assert_same_gradients,
    balance_coefficient,
    gradients_of,
    losses,
    stock_inputs,
    stock_step,
)
from tests.support.samples import Image, Video, sample
from tests.support.steps import assert_close, assert_same_step, averaged_gradients, precision_of
from tests.support.trees import branching
from tests.support.vision import ALL_VISION_TYPES

pytestmark = pytest.mark.slow
MESHES = [(2, 1), (3, 1), (4, 1), (2, 2)]
# A sum over all tokens would be beyond the loss's absolute limit by its rounding alone.
MEANS = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum-norm"]


def draw_model(rng, with_images=True):
    if rng.random() < 0.55:
        return draw_architecture(rng) | {"max_position_embeddings": 256}
    others = ["mixtral", "qwen3_moe", "qwen3_next", *(ALL_VISION_TYPES if with_images else ())]
    return {"model_type": rng.choice(others)}


def draw_sample(rng, model_type):
    parts = ["a" * rng.randint(1, 9), Image(rng.randint(1, 4), rng.randint(1, 4)), Image(1, 2), Video(4, 2, 1), "bc"]
    # GLM-4V's stock forward takes no image beside a video.
    parts = [part for part in parts if not (isinstance(part, Video) and model_type.startswith("glm4v"))]
    return sample(model_type, *rng.sample(parts, rng.randint(1, 3)), "de", seed=rng.randrange(100))


def draw_documents(rng, model_type):
    """A prefix tree or none. Some are longer than a shard, and some lie within one."""
    is_tree, count = rng.random() < 0.4, rng.randint(1, 6)
    if model_type in ALL_VISION_TYPES:
        return draw_with_images(rng, model_type)[0] if is_tree else [draw_sample(rng, model_type) for _ in range(count)]
    documents = [draw_document(rng, rng.choice([12, 60])) for _ in range(count)]
    if is_tree:
        documents[2:] = branching(*draw_forks(rng), seed=rng.randrange(1000))
    return rng.sample(documents, len(documents))


def weighted(values):
    """Each place has its own weight, so a value in the wrong one changes the gradients."""
    return (values * torch.arange(values.numel(), device=values.device).view_as(values).cos()).mean()


def by_token(values, documents, places):
    """[batch, length, ...] -> [the documents' tokens, ...]."""
    return torch.cat([values[row, at : at + len(one)] for one, (row, at) in zip(documents, places, strict=True)])


def objective_step(mesh, model, replicas, batches, exchange):
    model = seqshard.parallelize(model.to(mesh.device), mesh, exchange=exchange)
    output = model(**to_device(batches[mesh.dp_rank], mesh.device), output_values=True)
    values = by_token(output.token_values, *replicas[mesh.dp_rank])
    (output.loss + weighted(values)).backward()
    metrics = {name: value.item() for name, value in output.metrics.items()}
    return output.loss.item(), averaged_gradients(model), metrics, values.detach().cpu()


def stock_values(model, documents):
    inputs = (stock_inputs(model, one) | {"use_cache": False, "output_router_logits": False} for one in documents)
    return torch.cat([model.value_head(model.base_model(**one).last_hidden_state)[0, :, 0] for one in inputs])


@seeds(4, 200)
def test_a_drawn_objective_with_a_value_head_matches_the_reference(ranks, seed):
    rng = random.Random(seed)
    (sp, dp), architecture, kind = rng.choice(MESHES), draw_model(rng), rng.choice(list(KINDS))
    replicas = [draw_documents(rng, architecture["model_type"]) for _ in range(dp)]
    aggregation, form, exchange = rng.choice(MEANS), rng.choice(FORMS), draw_exchange(rng, sp)
    with naming(seed=seed, sp=sp, dp=dp, architecture=architecture, kind=kind, form=form, exchange=exchange):
        case = Case(with_value_head(tiny(**architecture)), [replicas], kind, aggregation)
        (batches,) = case.batches([form] * dp, output_log_probs=rng.random() < 0.3)
        placed = [(documents, collate(documents, form)[1]) for documents in replicas]
        results = ranks(sp, dp).run(exchange.run, objective_step, case.model, placed, batches)

        def other_terms(model):
            of_values = sum(weighted(stock_values(model, documents)) for documents in replicas) / dp
            balance = balance_coefficient(model) * losses(model, case.documents).balance
            return balance + of_values - of_values.detach()

        expected = case.expected(other_terms)
        assert_same_step(results[0], expected)
        assert {name: results[0][2][name] for name in expected[2]} == pytest.approx(expected[2], rel=1e-5, abs=1e-5)
        for rank, (*_, values) in enumerate(results):
            assert_close(values, stock_values(case.model, replicas[rank // sp]))


def full_outputs(model, batch):
    """Logits, each layer's hidden states and each router's logits, as [batch, length, ...]."""
    output = model(**batch, output_hidden_states=True)
    routers = getattr(output, "router_logits", None) or ()
    return [output.logits, *output.hidden_states, *(one.unflatten(0, output.logits.shape[:2]) for one in routers)]


def built(architecture):
    """In fp32, a recurrent layer's rounding alone takes a logit in ten thousand beyond the limit."""
    model = tiny(**architecture)
    if architecture["model_type"] in HYBRID_TYPES:
        model.double().set_experts_implementation("eager")
    return model


def outputs_step(mesh, architecture, documents, form, exchange):
    # Built here, because transformers records no hidden states for a model that was unpickled.
    model = seqshard.parallelize(built(architecture).to(mesh.device), mesh, exchange=exchange)
    batch, places = collate(documents, form)
    batch = to_device({name: value for name, value in batch.items() if "labels" not in name}, mesh.device)
    with precision_of(model):
        outputs = [by_token(values, documents, places) for values in full_outputs(model, batch)]
        sum(map(weighted, outputs)).backward()
    return [values.detach().cpu() for values in outputs], averaged_gradients(model)


@seeds(3, 120)
def test_drawn_logits_hidden_states_and_router_logits_match_the_reference(ranks, seed):
    rng = random.Random(seed)
    sp, architecture, form = rng.randint(2, 4), draw_model(rng), rng.choice(FORMS)
    documents, exchange = draw_documents(rng, architecture["model_type"]), draw_exchange(rng, sp)
    model = built(architecture)
    with naming(seed=seed, sp=sp, architecture=architecture, form=form, exchange=exchange):
        results = ranks(sp).run(exchange.run, outputs_step, architecture, documents, form)
        with precision_of(model):
            alone = [full_outputs(model, stock_inputs(model, one) | {"use_cache": False}) for one in documents]
            expected = [torch.cat(parts, 1)[0] for parts in zip(*alone, strict=True)]
            sum(map(weighted, expected)).backward()
        for outputs, _ in results:
            assert_close(outputs, expected)
        assert_same_gradients(results[0][1], gradients_of(model))


def classifier_step(mesh, model, batch, exchange):
    model = seqshard.parallelize(model.to(mesh.device), mesh, exchange=exchange)
    logits = model(**to_device(batch | {"labels": None}, mesh.device)).logits
    weighted(logits).backward()
    return logits.detach().cpu(), averaged_gradients(model)


@seeds(2, 60)
def test_a_drawn_classifier_matches_the_reference(ranks, seed):
    rng = random.Random(seed)
    sp, architecture = rng.randint(2, 4), draw_model(rng, with_images=False)
    form, exchange = rng.choice([form for form in FORMS if form != "shift_labels"]), draw_exchange(rng, sp)
    documents = draw_documents(rng, architecture["model_type"])
    with naming(seed=seed, sp=sp, architecture=architecture, form=form, exchange=exchange):
        model = classifier(**architecture)
        results = ranks(sp).run(exchange.run, classifier_step, model, collate(documents, form)[0])
        expected = torch.cat([model(one.ids[None], use_cache=False).logits for one in documents])
        weighted(expected).backward()
        for logits, _ in results:
            assert_close(logits, expected)
        assert_same_gradients(results[0][1], gradients_of(model))


def loss_step(mesh, model, batch, exchange):
    model = seqshard.parallelize(model.to(mesh.device), mesh, exchange=exchange)
    (loss := model(**to_device(batch, mesh.device)).loss).backward()
    return loss.item(), averaged_gradients(model)


@seeds(3, 120)
def test_drawn_holes_match_the_stock_model(ranks, seed):
    rng = random.Random(seed)
    sp, architecture = rng.randint(2, 4), draw_model(rng)
    documents, exchange = draw_documents(rng, architecture["model_type"]), draw_exchange(rng, sp)
    if architecture["model_type"] not in ALL_VISION_TYPES:  # without a target, the stock loss is NaN
        documents += make_documents([9], masked=0)
    batch = collate(documents, "right_padded")[0]
    # Each is one token, so that its query still sees a key. Rows that begin alike have some in common.
    columns = [column for column in range(1, batch["input_ids"].shape[1], 2) if rng.random() < 0.25]
    is_text = batch.get("mm_token_type_ids", 0 * batch["input_ids"]) == 0
    for row, document in enumerate(documents):
        for column in columns:
            if column < len(document) - 1 and is_text[row, column] and (column < 16 or rng.random() < 0.7):
                batch["attention_mask"][row, column] = 0
    batch["labels"][batch["attention_mask"] == 0] = -100
    with naming(seed=seed, sp=sp, architecture=architecture, exchange=exchange, mask=batch["attention_mask"]):
        model = tiny(**architecture)
        # In transformers 5.17, some image-text models read this only from the arguments.
        batch |= {"output_router_logits": True} if balance_coefficient(model) else {}
        assert_same_step(ranks(sp).run(exchange.run, loss_step, model, batch)[0], stock_step(model, batch))
