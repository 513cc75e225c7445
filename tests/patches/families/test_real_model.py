import inspect
import textwrap

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.batches import Document, collate
from tests.support.models import REAL_MODEL
from tests.support.reference import reference_step
from tests.support.steps import assert_same_step, sharded_step


def load():
    return AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32).train()


def step(mesh, batch, backend):
    return sharded_step(mesh, load(), [batch], backend)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.exhaustive)])
def test_smollm2_with_its_nine_heads_is_exact_on_packed_text(ranks, backend):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    texts = [inspect.getdoc(function) for function in (textwrap.wrap, textwrap.dedent, textwrap.indent)]
    rows = [torch.tensor(tokenizer(text).input_ids[:length]) for text, length in zip(texts, (61, 83, 37), strict=True)]
    documents = [Document(ids, ids) for ids in rows]

    results = ranks(sp=2).run(step, collate(documents)[0], backend)
    reference = load()
    if backend == "triton":
        # Over 49,152 logits, torch's fp32 softmax on a CPU loses about 1e-5 of its sum, and that moves some of
        # this model's gradients by 1e-3. The torch backend shares that softmax; the kernels' sum is more exact.
        reference.lm_head.register_forward_hook(lambda _, __, logits: logits.double())
    assert [held for _, _, held in results] == [[91], [90]]
    assert_same_step(results[0], reference_step(reference, documents))
