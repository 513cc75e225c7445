"""On real ranks, a drawn model, mesh and batch give the reference's outputs, loss and gradients."""

import random
from itertools import pairwise

import pytest
import torch

import seqshard
from tests.properties.draws import draw_architecture, draw_document, draw_exchange, draw_replica, naming, seeds
from tests.support.batches import FORMS, to_device
from tests.support.models import VOCABULARY, tiny
from tests.support.reference import document_statistics, gradients_of, mean_loss
from tests.support.stages import assert_trains_as_one_process
from tests.support.steps import assert_close, assert_same_step, averaged_gradients, checkpointed

pytestmark = pytest.mark.slow
MESHES = [(1, 1), (1, 2), (1, 3), *[(2, 1), (3, 1), (4, 1), (2, 2)] * 3]
LAYER_KINDS = {
    "gemma2": ["full_attention", "sliding_attention"],
    "gpt_oss": ["full_attention", "sliding_attention"],
    "qwen3_5_text": ["full_attention", "linear_attention"],
}


def objective(log_probs, entropy):
    """Each place has its own weight, so a value in the wrong one changes the gradients."""
    weights = torch.arange(log_probs.numel(), device=log_probs.device).view_as(log_probs).cos()
    return ((log_probs * weights).sum() + (entropy * weights.flip(1)).sum()) / 50


def step(mesh, model, batches, backend, reentrant, per_token, exchange):
    model = seqshard.parallelize(model.to(mesh.device), mesh, loss_backend=backend, exchange=exchange)
    model = model if reentrant is None else checkpointed(model, reentrant)
    batch = to_device(batches[mesh.dp_rank], mesh.device)
    output = model(**batch, output_log_probs=per_token, output_entropy=per_token)
    (output.loss + objective(output.log_probs, output.entropy) if per_token else output.loss).backward()
    values = [output.log_probs, output.entropy] if per_token else []
    with torch.no_grad():
        values.append(model(**{name: one for name, one in batch.items() if "labels" not in name}).logits)
    return output.loss.item(), averaged_gradients(model), [one.detach().cpu() for one in values]


def stock_values(model, replica, per_token):
    """Log-probs and entropy if they are asked for, then logits."""
    with torch.no_grad():
        logits = [model(one.ids[None], output_router_logits=False).logits[0] for one in replica.documents]
    statistics = [document_statistics(model, one) for one in replica.documents if per_token]
    asked = [replica.spread([one[kind] for one in statistics]) for kind in range(2 * per_token)]
    return [*asked, replica.spread(logits, VOCABULARY)]


@seeds(24, 600)
def test_a_drawn_step_matches_the_reference(ranks, seed):
    rng = random.Random(seed)
    (sp, dp), architecture = rng.choice(MESHES), draw_architecture(rng)
    replicas, per_token = [draw_replica(rng) for _ in range(dp)], rng.random() < 0.5
    options = {"backend": rng.choice(["torch"] * 5 + ["triton"]), "reentrant": rng.choice([None, None, False, True])}
    options, exchange = options | {"per_token": per_token}, draw_exchange(rng, sp)
    with naming(seed=seed, sp=sp, dp=dp, architecture=architecture, exchange=exchange, **options, replicas=replicas):
        model = tiny(**architecture)
        results = ranks(sp, dp).run(exchange.run, step, model, [one.batch for one in replicas], **options)

        documents = [document for replica in replicas for document in replica.documents]
        loss, expected = mean_loss(model, documents), [stock_values(model, one, per_token) for one in replicas]
        (loss + sum(objective(*values[:2]) for values in expected if per_token) / dp).backward()
        assert len({rank_loss for rank_loss, _, _ in results}) == 1
        assert_same_step(results[0], (loss.item(), gradients_of(model)))
        for rank, (_, _, values) in enumerate(results):
            replica = replicas[rank // sp]
            values[-1] *= replica.spread([1] * len(replica.places), 1)  # no logit is promised under padding
            assert_close(values, expected[rank // sp])


@seeds(2, 60)
def test_a_drawn_step_in_stages_matches_the_reference(ranks, tmp_path, seed):
    rng = random.Random(seed)
    sp, dp, pp = rng.choice([(1, 1, 2), (1, 1, 3), (1, 1, 4), (2, 1, 2), (2, 1, 2), (1, 2, 2)])
    layers, forwards, form = rng.randint(pp, 5), rng.randint(1, 4), rng.choice(FORMS)
    architecture = draw_architecture(rng) | {"num_hidden_layers": layers}
    if kinds := LAYER_KINDS.get(architecture["model_type"]):
        architecture["layer_types"] = rng.sample([*kinds, *rng.choices(kinds, k=layers - 2)], layers)
    ranges = list(pairwise([0, *sorted(rng.sample(range(1, layers), pp - 1)), layers]))
    documents = [draw_document(rng, 24) for _ in range(rng.randint(1, 2 * dp * forwards))]
    options = {"documents": documents, "forwards": forwards, "form": form, "ranges": ranges}
    with naming(seed=seed, sp=sp, dp=dp, pp=pp, architecture=architecture, **options):
        # The step is read from the change in the weights, which fp32 would round where a gradient is small.
        model = tiny(**architecture).double()
        model.set_experts_implementation("eager")
        assert_trains_as_one_process(ranks(sp, dp, pp), model, tmp_path, **options)
