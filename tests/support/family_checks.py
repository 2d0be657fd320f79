"""What every family must show. A family's tests subclass `FamilyChecks` and say how to write a checkpoint."""

import json
import math
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import jaxprobe as jp
from jaxprobe.checkpoints.hf import parameter_shapes
from jaxprobe.checkpoints.resolve import Checkpoint, locate
from jaxprobe.families.registry import family_of
from jaxprobe.model.load import load_processor
from jaxprobe.nn import kernels
from jaxprobe.nn.inputs import Inputs
from jaxprobe.parity.references import reference_of
from jaxprobe.parity.stages import check_parity
from jaxprobe.prompts.geometry import Preprocessing
from jaxprobe.prompts.packing import pack
from jaxprobe.sweeps.inspection import inspect_heads
from tests.support.accelerators import load_for_an_accelerator
from tests.support.checkpoints import SHARED, edit_config, noise_image
from tests.support.hooks import QUESTION, Hooks, answer_ids, assert_close, blocking, rows_of, writing
from tests.support.shapes import assert_highest_precision
from tests.support.sites import NEXT_LOGITS, SiteHooks, after_the_tower, edits_of, hooks_of, in_the_tower

CONFIGS = SHARED / "published-configs"
LONG_ANSWERS = ["on the left of the red cup", "to the right of it"]
SIZES = {"wide": (131, 47), "tall": (53, 118), "square": (64, 64), "tiny": (5, 3)}


def first_is_quick(cases):
    """For `parametrize`: the cases after the first are left to the full tier. A tuple holds several arguments."""
    first, *rest = cases
    rows = (case if isinstance(case, tuple) else (case,) for case in rest)
    return [first, *(pytest.param(*row, marks=pytest.mark.full) for row in rows)]


def processor_of(folder, **options):
    """Without reading the weights."""
    return load_processor(locate(folder), Preprocessing(**options))


def failures(stages):
    return [stage for stage in stages if not stage.passed]


def family_in(folder, stores_head=True):
    settings = json.loads((folder / "config.json").read_text())
    return family_of(settings)(folder, settings, stores_head)


def parameter_counts(family, config):
    """Ours and transformers', without any weights."""
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    return sum(map(math.prod, parameter_shapes(family).values())), sum(each.numel() for each in model.parameters())


def changed_copy(folder, tmp_path, part=None, **changes):
    copy = shutil.copytree(folder, tmp_path / "changed")
    settings = json.loads((copy / "config.json").read_text())
    edit_config(copy, **({part: settings[part] | changes} if part else changes))
    return copy


def assert_same_inputs(folder, **options):
    """Tokens and pixels against the reference's, which needs no model."""
    family, pictures = locate(folder).family, [noise_image(131, 47), noise_image(53, 118)]
    prompt = processor_of(folder, **options)(QUESTION, pictures)
    inputs = reference_of(family).inputs(QUESTION, pictures, Preprocessing(**options))
    assert prompt.tokens.ids[prompt.all.positions].tolist() == inputs["input_ids"][0].tolist()
    pixels = np.concatenate([each.ravel() for each in prompt.inputs.pixels])
    np.testing.assert_allclose(pixels, reference_of(family).pixels(inputs), atol=1e-6)
    return prompt


class FamilyChecks:
    edited_pictures = ("wide",)  # none for a checkpoint that another class runs in another layout, to save time
    least_cover = 0.02  # of a token, from which a change must reach it

    path_question = QUESTION

    def write(self, folder):
        """A small random checkpoint, laid out like the published ones."""
        raise NotImplementedError

    def token_inputs(self, prompt):
        """[image token, ...]: the pixel values that each token is made from, cut out without using the geometry."""
        raise NotImplementedError

    def resampling_margin(self, prompt):
        """How far, in the picture's pixels, resizing can spread a change."""
        rectangles = prompt.geometry().rectangles
        return max(5.0, float(np.nanmax(rectangles[:, 2:] - rectangles[:, :2])) / 4)

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp(cls.__name__) / "model"
        folder.mkdir()
        cls().write(folder)
        return folder

    @pytest.fixture(scope="class")
    @classmethod
    def loaded(cls, folder):
        return jp.load(folder)

    @pytest.fixture(scope="class")
    @classmethod
    def site_hooks(cls, folder):
        return SiteHooks(folder)

    @pytest.mark.parametrize("shape", first_is_quick(SIZES))
    def test_every_stage_matches_pytorch(self, folder, shape):
        assert not failures(check_parity(folder, noise_image(*SIZES[shape]), relative_tolerance=1e-5))

    @pytest.mark.full
    def test_swapped_tensors_fail_at_their_stage(self, folder):
        checkpoint = locate(folder)
        parameters, gate, up = dict(checkpoint.parameters), "decoder/layers/gate", "decoder/layers/up"
        parameters[gate], parameters[up] = parameters[up], parameters[gate]
        swapped = Checkpoint(**vars(checkpoint) | {"parameters": parameters})
        assert failures(check_parity(swapped, noise_image(*SIZES["square"])))[0].name == "layer 0 residual"

    @pytest.mark.full
    def test_head_sweep_and_patch_equal_hooks(self, folder, loaded):
        model, params, processor = loaded
        hooks, pictures = Hooks(folder), [noise_image(*SIZES["square"], seed) for seed in (1, 2)]
        clean, corrupt = (processor(QUESTION, picture, answers=["Left", "Right"]) for picture in pictures)
        inputs, corrupt_inputs = (hooks.inputs(QUESTION, picture) for picture in pictures)
        answers, layers = answer_ids(clean), range(model.config.layers)

        effects = jp.sweep_heads(model, params, clean, at=clean.text)
        for layer, count in enumerate(model.config.head_counts):
            zeroing = [writing(0, rows_of("text", clean), hooks.columns(head, layer)) for head in range(count)]
            expected = [hooks.margin(inputs, answers, ("z", layer, zero)) for zero in zeroing]
            assert_close((effects + effects.baseline)[layer, :count], expected)

        patched = jp.sweep_patch(model, params, clean, corrupt, groups=["image"]).patched
        rows, resid = rows_of("image", clean), hooks.read(inputs, "resid_post")
        patches = [("resid_post", layer, writing(resid[layer, rows], rows)) for layer in layers]
        assert_close(patched[0], [hooks.margin(corrupt_inputs, answers, patch) for patch in patches])

    @pytest.mark.full
    def test_an_edit_at_one_token_in_a_sweep_equals_apply(self, loaded):
        """In a picture, in the question, and in an answer: the engine may skip only what cannot see it."""
        model, params, processor = self.distinct(loaded)
        prompt = processor(QUESTION, noise_image(*SIZES["square"]), answers=LONG_ANSWERS)
        push = np.cos(np.arange(model.config.width)) * 5
        for group in (prompt.image, prompt.span("cat on the"), prompt.reply):
            middle = prompt.position(group.positions[len(group.positions) // 2])
            edits = [jp.affine("resid_post", shift=push, layers=layer, at=middle) for layer in (0, 1)]
            expected = [jp.margin(model.apply(params, prompt, edit)) for edit in edits]
            for cache in (None, jp.PrefixCache()):
                swept = jp.sweep(model, params, prompt, edits, cache=cache)
                assert_close(swept + swept.baseline, expected)
                assert np.abs(swept).max() > 1e-3
            if group.positions[0] <= prompt.image.positions[0]:
                assert_close(
                    jp.margin(model.apply(params, model.prefill(params, prompt, middle), edits[0])), expected[0]
                )

    @pytest.mark.full
    def test_direct_effects_add_up(self, loaded):
        """The rest is the embedding and the biases, and is not taken as what is left over."""
        model, params, processor = self.distinct(loaded)
        prompt = processor(QUESTION, noise_image(*SIZES["square"]), answers=["Left", "Right"])
        direct = jp.direct_effects(model, params, prompt)
        assert_close(direct.effect.sum() + direct.mlps.sum() + direct.rest, direct.total)
        step = prompt.deciding_step(2)
        logits, cap = np.asarray(model.apply(params, prompt).token_logits[:, step]), model.config.logit_cap
        assert_close(direct.total, np.subtract(*(cap * np.arctanh(logits / cap) if cap else logits)))

    @pytest.mark.full
    def test_inspected_heads_attend_as_in_a_plain_pass(self, loaded):
        model, params, processor = self.distinct(loaded)
        prompt = processor(QUESTION, noise_image(*SIZES["square"]))
        heads = [(0, 1), (model.config.layers - 1, 0)]
        found = inspect_heads(model, params, prompt, heads, 1, jp.PrefixCache())
        pattern = model.apply(params, prompt, capture=jp.Capture(pattern=prompt.last)).pattern
        expected = [pattern[layer, head, :, : len(prompt.pieces)] for layer, head in heads]
        np.testing.assert_allclose(found.attention, expected, atol=1e-5)  # both are NaN in a recurrent layer
        assert (found.written_logit[:, :, 0] > 0).all() and (found.written_logit[:, :, 1] < 0).all()

    @pytest.mark.full
    def test_a_patched_path_equals_hooks(self, folder, loaded):
        model, params, processor = self.distinct(loaded)
        hooks, pictures = Hooks(folder), [noise_image(*SIZES["square"], seed) for seed in (1, 2)]
        clean, corrupt = (processor(self.path_question, own, answers=["Left", "Right"]) for own in pictures)
        sources, inputs = (hooks.inputs(self.path_question, own) for own in pictures)
        receiver, layers = 1, range(model.config.layers)
        if max(map(len, answers := answer_ids(clean))) > 1:  # the hooks below know only the prompt's rows
            clean, corrupt = (processor(self.path_question, own, answers=["the", "is"]) for own in pictures)
            answers = answer_ids(clean)

        frozen = [
            (site, n, writing(own))
            for site in ("z", "mlp_out")
            for n, own in enumerate(hooks.each(inputs, site, layers))
        ]
        sent, received = hooks.columns(1, 0), hooks.columns(2)
        sender = "z", 0, writing(hooks.each(sources, "z", [0])[0][:, sent], columns=sent)
        with hooks.reference.hooked(*frozen, sender):
            (queries,) = hooks.each(inputs, "q", [receiver])
        expected = hooks.margin(inputs, answers, ("q", receiver, writing(queries[:, received], columns=received)))
        found = jp.sweep_paths(model, params, clean, corrupt, [(receiver, 2)], layers=0).sel(layer=0, head=1)
        assert_close(found.patched, expected)
        assert abs(found.effect) > 5e-5

    def distinct(self, loaded):
        if not self.edited_pictures:
            pytest.skip("Another class has this architecture.")
        return loaded

    @pytest.mark.full
    def test_a_knockout_of_a_box_equals_hooks(self, folder, loaded):
        hooks, picture = Hooks(folder), noise_image(*SIZES["square"])
        prompt, inputs = loaded[2](QUESTION, picture, answers=["Left", "Right"]), hooks.inputs(QUESTION, picture)
        box = prompt.box((20, 20, 30, 30))
        effects = jp.sweep_knockout(*loaded[:2], prompt, at="last", keys=box, layers=1)
        blocked = "attn_scores", 1, blocking(rows_of("last", prompt), box.positions)
        assert_close(effects + effects.baseline, [hooks.margin(inputs, answer_ids(prompt), blocked)])

    @pytest.mark.full
    def test_a_function_at_each_site_equals_hooks(self, loaded, site_hooks):
        (model, params, processor), hooks = self.distinct(loaded), site_hooks
        pictures = [noise_image(*SIZES[shape]) for shape in self.edited_pictures]
        prompt, inputs = processor(QUESTION, pictures), hooks.inputs(QUESTION, *pictures)
        variants = [in_the_tower(prompt, n) + after_the_tower(prompt) for n in range(model.vision_config.layers)]
        expected = [hooks.next_logits(inputs, *hooks_of(model, variant)) for variant in variants]

        edits, changes = edits_of(variants[0]), hooks_of(model, variants[0])
        capture = jp.Capture(vision_pattern="all", vision_mlp_hidden="all", layers=-1)
        outputs = model.apply(params, prompt, edits, capture)
        assert_close(outputs.next_logits, expected[0])
        for site, (found,) in outputs.captured.items():
            assert_close(found, hooks.seen(inputs, site, len(variants) - 1, *changes), 1e-4)
        for change in changes:
            without = hooks.next_logits(inputs, *(own for own in changes if own is not change))
            assert np.abs(without - expected[0]).max() > 2e-3, f"{change[0]} does not matter"

        swept = jp.sweep(model, params, prompt, map(edits_of, variants), NEXT_LOGITS)
        assert_close(swept.baseline, hooks.next_logits(inputs))
        assert_close(swept.effect + swept.baseline, expected)

        reply = jp.generate(model, params, prompt, edits, capture, max_new_tokens=3)
        ids, logprobs = hooks.greedy(inputs, 3, *changes)
        assert reply.ids == ids
        assert_close(reply.logprobs, logprobs)
        assert_close(reply.seen.vision_pattern, outputs.vision_pattern)

    @pytest.mark.full
    def test_a_box_or_a_mask_selects_the_patches_whose_pixels_changed(self, loaded, site_hooks):
        for size, box in (((390, 150), (200, 60, 290, 100)), ((170, 330), (20, 170, 70, 230))):
            plain = noise_image(*size)
            painted, mask = plain.copy(), np.zeros(size[::-1], bool)
            painted.paste(plain.crop(box).point(lambda value: value // 4), box)
            mask[box[1] : box[3], box[0] : box[2]] = True
            before, after = (
                site_hooks.seen(site_hooks.inputs(QUESTION, own), "vision_resid_pre", 0) for own in (plain, painted)
            )
            changed, prompt = set(np.flatnonzero(np.abs(before - after).max(1) > 1e-4)), loaded[2](QUESTION, plain)
            grown = prompt.box(box + self.resampling_margin(prompt) * np.array([-1, -1, 1, 1])).patches
            assert len(before) == len(grown.mask) > 1.3 * len(grown.positions)
            for inner in (prompt.box(box, cover=0.05), prompt.region(mask, cover=0.05)):
                assert set(inner.patches.positions) <= changed <= set(grown.positions)
            if getattr(tower := loaded[0].network.vision, "sam", None) is None:  # what an attribution map draws
                before, after = (
                    tower.patch_pixels(loaded[2](QUESTION, own).inputs.pixels[0]) for own in (plain, painted)
                )
                assert changed <= set(np.flatnonzero((before != after).any((1, 2, 3)))) <= set(grown.positions)

    @pytest.mark.full
    def test_float32_asks_for_the_highest_precision(self, loaded):
        model, params, processor = loaded
        prompt = processor(QUESTION, noise_image(*SIZES["square"]))
        assert_highest_precision(lambda params: model.encode(params, prompt).inputs.features, params)

    @pytest.mark.full
    def test_a_conversion_stands_alone(self, folder, loaded, tmp_path):
        source = shutil.copytree(folder.parent, tmp_path / "source") / folder.name
        converted = jp.convert(source, tmp_path / "converted")
        shutil.rmtree(source.parent)
        model, params, processor = jp.load(converted)
        assert model.network == loaded[0].network
        ours, theirs = ((p, each(QUESTION, noise_image()).inputs) for p, each in ((params, processor), loaded[1:]))
        jax.tree.map(np.testing.assert_array_equal, ours, theirs)

    @pytest.mark.parametrize("seed", first_is_quick(range(8)))
    def test_a_box_selects_the_tokens_whose_pixels_changed(self, loaded, seed):
        random, processor = np.random.default_rng(seed), loaded[2]
        size = random.integers(120, 420, 2)
        corner = (size * random.uniform(0.3, 0.5, 2)).astype(int)
        box = np.concatenate([corner, corner + size * random.uniform(0.15, 0.45, 2)]).astype(int)
        plain = Image.new("RGB", size.tolist(), (60, 90, 120))
        painted = plain.copy()
        painted.paste((250, 240, 10), box.tolist())
        before, after = processor(QUESTION, plain), processor(QUESTION, painted)

        difference = np.abs(self.token_inputs(before) - self.token_inputs(after))
        changed = set(before.image.positions[difference.reshape(len(difference), -1).max(1) > 1e-3])
        grown = box + self.resampling_margin(before) * np.array([-1, -1, 1, 1])
        assert set(before.box(box, cover=self.least_cover).positions) <= changed <= set(before.box(grown).positions)


class SeveralPicturesChecks(FamilyChecks):
    @pytest.mark.full
    def test_several_images_match_pytorch(self, folder):
        pictures = [noise_image(131, 47, 1), noise_image(53, 118, 2)]
        assert not failures(check_parity(folder, pictures, relative_tolerance=1e-5))


class AnySizeChecks(SeveralPicturesChecks):
    """What the families whose token count follows the picture must also show."""

    @pytest.mark.full
    def test_pictures_of_many_sizes_compile_the_tower_a_few_times(self, loaded, compilations):
        model, params, processor = loaded
        prompts = [processor(QUESTION, noise_image(width, 120 - width // 2)) for width in range(40, 160, 10)]
        for prompt in prompts:
            model.encode(params, prompt)
        assert len({prompt.inputs.pixels[0].shape for prompt in prompts}) > 2 * compilations.count("jit(encode_alike)")

    def test_a_budget_sizes_each_picture_as_in_the_reference(self, folder):
        prompt = assert_same_inputs(folder, max_image_tokens=12)
        assert all(8 <= len(placed.positions) <= 12 for placed in prompt.notes.images)

    @pytest.mark.full
    def test_bfloat16_stays_near_float32(self, folder, loaded):
        prompt = loaded[2](QUESTION, noise_image(64, 64))
        exact, rough = (m.apply(p, prompt).next_logits for m, p, _ in (loaded, jp.load(folder, dtype="bfloat16")))
        assert rough.dtype == np.float32
        assert 0 < np.linalg.norm(rough - exact) < 0.05 * np.linalg.norm(exact)

    @pytest.mark.full
    def test_answers_and_spans_fall_on_their_words(self, folder):
        for system_prompt in (None, "Be brief."):
            processor = processor_of(folder, system_prompt=system_prompt)
            prompt = processor(QUESTION, noise_image(), answers=["Left", "Right"])
            assert [processor.tokenizer.decode(ids) for ids in answer_ids(prompt)] == ["Left", "Right"]
            assert processor.tokenizer.decode(prompt.tokens.ids[prompt.span("cat").positions]).strip() == "cat"

    @pytest.mark.full
    def test_the_system_prompt_and_template_can_be_replaced(self, folder, loaded):
        assert "Be brief." in assert_same_inputs(folder, system_prompt="Be brief.").notes.text
        template = "Look. " + loaded[2](QUESTION).notes.chat.template
        assert assert_same_inputs(folder, template=template).notes.text.startswith("Look. ")

    def test_a_typed_image_token_stays_text(self, loaded):
        plain = loaded[2](QUESTION, noise_image())
        typed = loaded[2](f"What is {plain.notes.chat.image_token}?", noise_image())
        assert typed.image.positions.tolist() == plain.image.positions.tolist()

    def test_the_processed_views_are_the_resized_picture(self, loaded):
        picture = noise_image(131, 47)
        whole = loaded[2](QUESTION, picture).notes.images[0].layout.processed()[-1]
        np.testing.assert_array_equal(whole, picture.resize(whole.size))


class DecoderChecks:
    """What a family must also show if its decoder is not Llama's in kind. Mix it into a `FamilyChecks`."""

    @pytest.mark.full
    def test_long_answers_and_a_long_prompt_equal_pytorch(self, folder, loaded):
        (model, params, processor), hooks = loaded, Hooks(folder)
        pictures, question = [noise_image(131, 47, 1), noise_image(53, 118, 2)], " ".join([QUESTION] * 6)
        answers = [" ".join([own] * repeats) for own in LONG_ANSWERS for repeats in (1, 9)] + ["Left"]
        prompt, inputs = processor(question, pictures, answers=answers), hooks.inputs(question, *pictures)
        expected = [hooks.reference.logprob(inputs, own) for own in answer_ids(prompt)]
        assert_close(model.apply(params, prompt).logprobs, expected)
        assert_close(model.apply(params, model.prefill(params, prompt)).logprobs, expected)

    @pytest.mark.full
    def test_a_batch_generates_as_its_rows_are_scored(self, loaded):
        model, params, processor = loaded
        prompts = [processor(QUESTION, noise_image()), processor("Where?", noise_image(seed=1))]
        for batch in (jp.batch(prompts), model.prefill(params, jp.batch(prompts))):
            for prompt, replies in zip(
                prompts, jp.generate(model, params, batch, samples=2, max_new_tokens=6), strict=True
            ):
                ids, layouts = prompt.tokens.ids[prompt.all.positions], [own.layout for own in prompt.notes.images]
                shape = model.config.position_axes, model.config.two_way
                packed = pack(ids, [replies[1].ids], False, prompt.image.positions, layouts, *shape)
                replay = model.apply(params, jp.Prompt(Inputs(*packed, prompt.inputs.pixels)))
                assert_close(replies[1].logprobs, replay.token_logprobs[0, : len(replies[1].ids)])

    @pytest.mark.full
    def test_estimates_are_exact_for_faint_edits(self, loaded):
        """The frozen estimate leaves out nothing of first order, whichever tokens the picture can see."""
        model, params, processor = loaded
        prompt = processor(QUESTION, noise_image(*SIZES["square"]), answers=LONG_ANSWERS)
        edits = [jp.affine("z", 0.99, layers=layer, heads=head, at="all") for layer in range(3) for head in range(4)]
        exact = jp.sweep(model, params, prompt, edits).values
        for method in ("frozen", "gradient"):
            found = jp.sweep(model, params, prompt, edits, method=method).values
            assert np.linalg.norm(found - exact) < 0.03 * np.linalg.norm(exact)

    @pytest.mark.full
    def test_an_accelerator_s_path_gives_the_same(self, folder, loaded):
        """Layers that lie apart, other padding, and attention through a kernel's interface."""
        model, params, processor = load_for_an_accelerator(
            folder, None if loaded[0].config.score_cap else kernels.plain
        )
        prompts = [
            processor(own, noise_image(*SIZES["square"]), answers=["Left", "Right"]) for own in (QUESTION, "Where?")
        ]
        for at in ("all", "text"):
            found, expected = (jp.sweep_layers(*own, prompts, at=at) for own in ((model, params), loaded[:2]))
            assert_close(found + found.baseline, expected + expected.baseline)
        assert_close(jp.margin(model.apply(params, prompts[0])), expected.baseline[0])
