"""What public objects print, and what a notebook shows of them."""

import inspect
import pickle
import re

import jax
import numpy as np
import pytest
from bs4 import BeautifulSoup

import jaxprobe as jp
from docs.scripts import reference
from jaxprobe.grounding.heatmaps import Cells, Grounding
from jaxprobe.hosted import Reply
from jaxprobe.representations.subspaces import Subspace
from tests.support.browser import HOSTILE, WIDTHS, too_wide
from tests.support.checkpoints import noise_image
from tests.support.dictionaries import WRITTEN
from tests.support.hooks import QUESTION
from tests.support.reports import heads_result
from tests.support.sketches import write_spg


def shown(item):
    return BeautifulSoup(item._repr_html_(), "html.parser")


def test_a_prompt_gives_its_question_size_and_answers(vlm, prompt):
    model, params, processor = vlm
    size = f"{len(prompt.pieces)} tokens, 4 of them for 1 picture"
    assert repr(prompt) == f"Prompt({QUESTION!r}, {size}, answers=['Left', 'Right'])"
    assert "encoded" in repr(model.encode(params, prompt))
    assert re.fullmatch(r"Prompt\('Hi', \d+ tokens, response='Yes.'\)", repr(processor("Hi", response="Yes.")))
    assert repr(jp.batch([prompt, prompt])) == f"Batch(2 prompts, padded to {prompt.tokens.length} tokens)"
    page = shown(prompt)
    assert "<image> × 4" in [own.get_text() for own in page.select("span")] and len(page.select("img")) == 1
    assert [own.get_text() for own in page.select("td")] == ["Left", "Right"]


def test_a_group_gives_its_tokens(prompt):
    cat, total, image = prompt.span("cat"), len(prompt.pieces), prompt.image.positions
    text = "".join(prompt.pieces[own] for own in cat.positions)
    assert repr(cat).startswith(f"Group({len(cat.positions)} of {total} tokens at {cat.positions[0]}")
    assert repr(cat).endswith(f": {text!r})") and "".join(own.get_text() for own in shown(cat).select("mark")) == text
    assert repr(prompt.image) == f"Group(4 of {total} tokens at {image[0]}-{image[-1]}: '[<image> × 4]')"
    assert [own["title"] for own in shown(~~prompt.image & prompt.position(0, image[1])).select("mark")] == [
        f"position {image[1]}"
    ]
    assert repr(prompt.reply).endswith("and any that are generated)")
    assert repr(prompt.patch(0, 1, 5)) == "PatchGroup(3 of 16 positions at 0-1, 5)"
    assert pickle.loads(pickle.dumps(cat))._repr_html_() is None


def test_outputs_name_their_answers_and_a_model_its_sizes(vlm, prompt):
    model, params, _ = vlm
    outputs = model.apply(params, prompt, capture=jp.Capture(z=prompt.last, layers=1))
    left, right = (f"{own:.3f}" for own in outputs.logprobs)
    assert (
        repr(outputs)
        == f"Outputs(log p('Left')={left}, log p('Right')={right}, z=float32[1, 6, 1, {model.config.head_size}])"
    )
    assert [own.get_text() for own in shown(outputs).select("td")][3:5] == ["'Right'", right]
    assert repr(jax.tree.map(lambda own: own, outputs)).startswith(f"Outputs(log p(answer 0)={left}")
    assert repr(model) == "Model('tiny-vlm', 3 layers with 18 heads in all, width 36, a vision tower of 2 layers)"
    rows = [[cell.get_text() for cell in row.select("td")] for row in shown(model).select("tr")]
    assert ["width", "36", "24"] in rows and "mlp_hidden" in shown(model).get_text()


def test_edits_and_captures_say_where_they_act(prompt):
    assert (
        repr(jp.affine("z", 0, layers=[1, 2], heads=3, at=prompt.last))
        == "Edit(affine of z, at=1 token, layers=[1, 2], heads=3)"
    )
    assert repr(jp.block("text", "image")) == "Edit(block of attn_scores, at='text', keys='image', layers='all')"
    assert (
        repr(jp.Capture(pattern="last", z=True, layers=-1))
        == "Capture(pattern at 'last', layers -1; z at every token, layers -1)"
    )


def test_pytrees_print_while_they_are_traced_or_hold_anything(vlm, prompt):
    model, params, _ = vlm
    trees = [
        prompt,
        prompt.last,
        jp.affine("z", 0, layers=1, at=prompt.last),
        jp.Capture(z=prompt.last),
        model.apply(params, prompt),
    ]
    printed = []
    jax.eval_shape(lambda traced: printed.extend(map(repr, traced)), trees)
    for leaf in (np.shape, lambda own: None, lambda own: np.stack([own, own])):
        mapped = jax.tree.map(leaf, trees)
        printed += map(repr, mapped)
        assert mapped[0]._repr_html_() is None and mapped[1]._repr_html_() is None
    assert [own.partition("(")[0] for own in printed] == ["Prompt", "Group", "Edit", "Capture", "Outputs"] * 4


@pytest.mark.full
def test_every_class_of_the_reference_has_a_short_repr(vlm, tmp_path):
    model, params, processor = vlm
    long, many = "word " * 40, np.arange(2000.0)
    prompt = processor(long, noise_image(), answers=[f"answer {own}" for own in range(9)])
    generation = jp.generate(model, params, prompt, capture=jp.Capture(z="last"), max_new_tokens=30)
    study = jp.Study(*vlm, [jp.Example("a", long, answer=long, extra={"column": long})])
    sketches = jp.sketch.read_sketches(write_spg(tmp_path / "spg"))
    picture, scene = jp.sketch.read_targets(tmp_path / "spg")[0], jp.relations.scenes(2)[0]
    items = [
        *(
            model,
            processor,
            model.config,
            model.vision_config,
            generation,
            generation.seen,
            model.apply(params, prompt),
        ),
        *(prompt, jp.batch([prompt] * 9), prompt.geometry(), prompt.all, prompt.all.patches, jp.Capture(z=prompt.all)),
        *(jp.mask_heads(np.ones((3, 6))), jp.margin, jp.contrast("a"), jp.PrefixCache(), jp.explore(heads_result())),
        *(jp.Direction(model, np.ones(36), 1), jp.HeadSet(model, list(np.ndindex(3, 6)))),
        jp.Dictionary.load(WRITTEN / "sae_lens" / "topk", model),
        jp.fit_probe(np.random.default_rng(0).normal(size=(20, 2, 36)), ["a", "b"] * 10),
        Subspace(np.eye(36, 2), heads_result().curve.isel(k=0).rename(set="swap").to_dataset(name="restored")),
        *(
            study,
            study.examples[0],
            study.case(0),
            jp.summarise(many.reshape(20, -1), range(20)),
            Reply(long, False, 0),
        ),
        *(sketches[0], picture, picture.targets[0], picture.image, scene, scene.question()),
        Grounding(Cells.of(prompt.geometry()), np.ones((2, 2))),
    ]
    for item in items:
        assert re.fullmatch(rf"{type(item).__name__}\([^\n]{{1,260}}\)", repr(item)) and " at 0x" not in repr(item)
    classes = set(re.findall(r"^### `(?:\w+\.)*([A-Z]\w+)`", reference.PAGE.read_text(), re.MULTILINE))
    elsewhere = {name for name in jp.overlays.__all__ if inspect.isclass(getattr(jp.overlays, name))} | {
        "Exchange",
        "HostedModel",
    }
    plain = {"CroppedWarning", "InputError", "InputWarning", "Options", "Consensus", "OrderScores"}
    assert classes - elsewhere - plain == {type(item).__name__ for item in items}


@pytest.mark.parametrize("width", WIDTHS)
def test_a_user_s_text_stays_text_in_a_notebook(vlm, visit, tmp_path, width):
    model, params, processor = vlm
    prompt = processor(HOSTILE, noise_image(), answers=[HOSTILE[:60], "b"])
    named = jp.Model(model.network, HOSTILE)
    items = [prompt, prompt.text, jp.batch([prompt, prompt]), named, model.apply(params, prompt)]
    path = tmp_path / "notebook.html"
    path.write_text(f'<meta charset="utf-8"><main>{"".join(own._repr_html_() for own in items)}</main>')
    page = visit(path, width)
    assert page.evaluate("window.ran") is None and (page.locator("script").count(), page.locator("img").count()) == (
        0,
        1,
    )
    assert page.inner_text("main").count(HOSTILE[:60]) >= 4 and too_wide(page) == []
