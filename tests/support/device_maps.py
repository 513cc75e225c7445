"""Tiny models that accelerate's own hooks spread over two devices."""

import copy

from accelerate import dispatch_model

import seqshard
from tests.support.batches import collate, make_documents
from tests.support.devices import matmuls_as_launches
from tests.support.reference import gradients_of
from tests.support.samples import Image, sample
from tests.support.vision import ALL_VISION_TYPES


def device_map(model, first, second):
    """The embeddings and the first layer on one device. All else on the other, unless it is tied."""
    embeddings, decoder, places = model.get_input_embeddings().weight, model.get_decoder(), {}

    def place(parent, prefix):
        for name, child in parent.named_children():
            if child is decoder.layers or decoder in set(child.modules()):
                place(child, f"{prefix}{name}.")
            else:
                is_first = child is decoder.layers[0] or embeddings in set(child.parameters())
                places[prefix + name] = str(first if is_first else second)

    place(model, "")
    return places


def dispatched(model, devices, unnamed=None):
    """A copy. accelerate sends a batch to any one of the devices, unless it is told: here, away from the embeddings."""
    model = copy.deepcopy(model)
    skipped = model._skip_keys_device_placement
    places = {name: place for name, place in device_map(model, *devices).items() if name != unnamed}
    # Where the two are one GPU, accelerate would leave its hooks out.
    return dispatch_model(model, places, main_device=str(devices[1]), skip_keys=skipped, force_hooks=True)


def spread(model, devices, unnamed=None):
    return seqshard.parallelize(dispatched(model, devices, unnamed), seqshard.init_mesh())


def documents_for(model_type, lengths=(11, 1, 6)):
    documents = make_documents(lengths)
    return [*documents, sample(model_type, "ab", Image(2, 3), "cd")] if model_type in ALL_VISION_TYPES else documents


def step_of(model, documents, form="packed", **arguments):
    """The loss and the gradients. The batch starts on the host."""
    model.zero_grad()
    with matmuls_as_launches():
        loss = model(**collate(documents, form)[0], **arguments).loss
        loss.backward()
    return loss.item(), {name: gradient.cpu() for name, gradient in gradients_of(model).items()}
