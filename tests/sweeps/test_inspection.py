"""What the explorer shows of a head, against PyTorch's activations."""

import numpy as np
import xarray as xr

from jaxprobe.runs.viewing import strongest_heads
from jaxprobe.sweeps.inspection import inspect_heads
from tests.support.hooks import assert_close


def test_attention_and_written_tokens_equal_hooks(vlm, prompt, hooks, inputs):
    heads, theirs = [(2, 5), (0, 1), (2, 0)], hooks.reference.model
    length = len(prompt.asked_pieces)
    found = inspect_heads(*vlm[:2], prompt, heads, most_weights=3 * 4 * length)
    assert found["query"].values.tolist() == list(range(length - 4, length))
    norm, top = theirs.get_decoder().norm, hooks.read(inputs, "resid_post")[-1, -4:]
    scale = norm.weight / (top.square().mean(-1, keepdim=True) + norm.variance_epsilon).sqrt()
    pattern, z = hooks.read(inputs, "pattern"), hooks.read(inputs, "z")[:, -4:]
    for row, (layer, head) in enumerate(heads):
        assert_close(found.attention[row], pattern[layer, head, -4:])
        out, columns = hooks.reference.layers[layer].self_attn.o_proj.weight, hooks.columns(head)
        logits = theirs.lm_head(z[layer][:, columns] @ out[:, columns].T * scale)
        for sign in (0, 1):
            values, ids = (logits - logits.mean(-1, keepdim=True)).topk(5, largest=sign == 0)
            assert_close(found.written_logit[row, :, sign], values)
            assert found.written_token.values[row, -1, sign].tolist() == vlm[2].tokenizer.batch_decode(ids[-1, :, None])


def test_the_largest_heads_are_inspected_and_then_the_significant_ones():
    dims = ("layer", "head")
    effect, significant = [[np.nan, -9, 8], [7, 1, 2]], [[False, False, False], [False, True, False]]
    result = xr.Dataset({"effect": (dims, effect), "significant": (dims, significant)}, {"layer": [4, 6]})
    assert strongest_heads(result, 4) == [(4, 1), (4, 2), (6, 1), (6, 0)]
    assert len(strongest_heads(result, 9)) == 5
    assert strongest_heads(result.assign(effect=result.effect.assign_attrs(tower="vision"))) == []
