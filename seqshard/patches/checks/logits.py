"""Compare the fused head with the model's own, to find a transform of the logits that the family does not state."""

import torch
from transformers import PreTrainedModel

from seqshard.errors import UnsupportedModelError
from seqshard.loss.fused import token_statistics
from seqshard.patches.head import head_settings, run_in_head, stock_head_output
from seqshard.patches.state import in_eval_mode
from seqshard.patches.structure import head_features

# Large rows make large logits, and only those show a soft cap.
_PROBE_SCALES = (1.0, 1.0, 16.0, 16.0, 256.0, 256.0)


@torch.no_grad()
def check_head(model: PreTrainedModel, device: torch.device) -> None:
    """Refuse a model that does more between its decoder and its logits than its family says."""
    head = model.get_output_embeddings()
    width, _ = head_features(model)
    dtype = next((weight.dtype for weight in head.parameters() if weight.is_floating_point()), model.dtype)
    generator = torch.Generator().manual_seed(0)
    rows = torch.stack([scale * torch.randn(width, generator=generator, device="cpu") for scale in _PROBE_SCALES])
    rows = rows.to(device, dtype)
    settings = head_settings(model, device)

    # Autocast would cache the weight's cast from here, with no gradient, for the step that follows.
    with in_eval_mode(head), torch.autocast(device.type, enabled=False):
        logits = stock_head_output(model, rows[None]).logits[0]
        targets = logits.argmin(1)
        targets[::2] = logits[::2].argmax(1)
        try:
            fused = run_in_head(head, rows, lambda parts: token_statistics(parts, targets, settings)[0])
        except (IndexError, RuntimeError) as error:
            if not head._forward_hooks:
                raise
            raise _unknown_transform(model) from error  # a hook was given log-probs in place of logits
    expected = logits.float().log_softmax(1).gather(1, targets[:, None])[:, 0]
    # 1e-3 leaves room for TF32.
    precision = max(4 * torch.finfo(logits.dtype).eps, 1e-3)
    tolerance = precision * (1 + logits.float().nan_to_num(0, 0, 0).abs().amax(1))
    if fused.shape != expected.shape or ((fused - expected).abs() > tolerance).any():
        raise _unknown_transform(model)


def _unknown_transform(model: PreTrainedModel) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{type(model).__name__} transforms its logits, in its forward or in a hook on its head, in a way that "
        "the fused head does not know. Remove the hook, or state the transform in the family: docs/design.md."
    )
