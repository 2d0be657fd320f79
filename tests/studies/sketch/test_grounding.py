"""The grounding study from end to end: on planted attention, and on the small random model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import xarray as xr
from PIL import Image, ImageOps

import jaxprobe as jp
from jaxprobe.grounding import heads as head_sets
from jaxprobe.runs.folder import RunFolder
from jaxprobe.runs.statistics import summarise
from jaxprobe.studies.sketch import sentences, stored_attention
from tests.support.browser import HOSTILE, WIDTHS, illegible, too_wide
from tests.support.checkpoints import SHARED, needs_shared
from tests.support.coco import COLOURS, write_coco
from tests.support.commands import jaxprobe


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("coco"))


@pytest.fixture(scope="module")
def tiled(vlm_folder):
    """With a 6x6 grid and a thumbnail."""
    return jp.load(vlm_folder)


def plant(patch, heads=lambda number: (3,)):
    """From the phrase's token, these heads of layer 2 look at the named colour. The last token ignores the name."""

    def rows(model, params, prompt, phrase, cache):
        pixels = np.asarray(prompt.notes.images[0].picture)
        random = np.random.default_rng(pixels[30, 30])
        rows = random.random((2, 3, 6, prompt.tokens.length)) * random.uniform(1e-3, 2e-3, (2, 3, 6, 1))
        for token, colours in enumerate([COLOURS.values(), [COLOURS[phrase[-3:]]]]):
            if (mask := np.any([(pixels == colour).all(-1) for colour in colours], 0)).any():
                rows[token, 2, list(heads(pixels[30, 30, 0]))] += 0.1 * prompt.region(mask, view="tiles").mask
        return rows

    patch.setattr(stored_attention, "query_rows", rows)


@pytest.fixture(scope="module")
def planted(tiled, coco, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "planted"
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        jp.sketch.ground(*tiled, coco, out, query_token="phrase", top=1, presence=True, ladder={"greyscale": None})
    return out


def pointing(run, source="heads"):
    return float(run.score.sel(source=source, measure="pointing"))


def test_a_planted_head_beats_its_controls(planted):
    run = jp.open_run(planted)
    assert run.heads.values.tolist() == ["2.3"] and run.frequency[2, 3] == 1
    assert [pointing(run, source) for source in ("heads", "centre", "other_query")] == [1, 0, 0]
    assert 0.1 < pointing(run, "random_heads") < 0.5
    assert "Pointing (1.00) beats its controls" in run.notes[1]
    assert run.auroc.values[:2].tolist() == [1, 1]
    assert run.ladder.sel(measure="pointing")[1] < 0.5 and run.ladder_change_high.sel(measure="pointing")[1] < 0
    paired = run.per_example.sel(source="heads") - run.per_example.sel(source="random_heads")
    expected = summarise(paired.values, [name.split("/")[0] for name in run.example.values])
    np.testing.assert_allclose(run.advantage_low.sel(rival="random_heads"), expected.low)
    by_hand = run.per_example.groupby(run.question_category).mean()
    np.testing.assert_allclose(run.by_category, by_hand)


def test_a_head_that_ignores_the_question_is_called_out(planted):
    run = jp.sketch.rescore(planted, query_token="last")
    assert pointing(run) == pointing(run, "other_query") == 0.5
    assert run.score.sel(source="heads", measure="macc@0.1") > 0.9
    assert all("does not beat" in note and "the other query" in note for note in run.notes[1:5])


def test_no_picture_is_scored_with_heads_chosen_on_it(tiled, coco, monkeypatch):
    plant(monkeypatch, heads=lambda number: [number])  # each picture has a head of its own
    pictures, choices = jp.sketch.read_targets(coco)[:5], {"query_token": "phrase", "top": 1, "draws": 1}
    assert pointing(jp.sketch.ground(*tiled, pictures, per_example=True, **choices)) == 1
    run = jp.sketch.ground(*tiled, pictures, **choices)
    used = run.fold_heads.values[run.fold.values]
    assert sorted(set(run.fold.values)) == [0, 1, 2, 3, 4] and pointing(run) < 0.5
    assert all(heads != f"2.{picture}" for heads, picture in zip(used, run.picture.values, strict=True))


@pytest.mark.full
def test_baselines_are_scored_by_the_same_code(planted, coco, tmp_path):
    for picture in jp.sketch.read_targets(coco):
        for target, other in zip(picture.targets, picture.targets[::-1], strict=True):
            for name in ("right", "wrong"):
                (tmp_path / name / picture.id).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / "right" / f"{target.id}.npy", target.mask("filled")[None, ::2, ::2] - 5.0)
            Image.fromarray(other.mask("filled")).save(tmp_path / "wrong" / f"{target.id}.png")
    flags = ["--baseline", f"right={tmp_path}/right", "--baseline", f"wrong={tmp_path}/wrong"]
    found = jaxprobe("sketch", "rescore", planted, *flags, out=tmp_path / "run", draws=1, json=True).json
    right, wrong = found["baselines"]["right"], found["baselines"]["wrong"]
    assert (right["pointing"], right["macc"]) == (1, {"0.1": 1, "0.3": 1, "0.5": 1})
    assert (wrong["pointing"], wrong["advantage"]["pointing"]) == (0, 1) and wrong["advantage"]["p"]["pointing"] < 0.01
    assert found["presence"]["auroc"]["heads"] == 1 and list(found["ladder"]) == ["original", "greyscale"]
    for part in (found["ladder"]["original"], found["by_count"]["2"]):
        for name, control in found["controls"].items():
            assert part["controls"][name]["macc"] == pytest.approx(control["macc"])
    assert found["out"] == str(tmp_path / "run") and "rung greyscale: Pointing" in found["notes"][-1]
    assert "Pointing (1.00) beats" in (tmp_path / "run" / "report.html").read_text()
    assert jp.sketch.rescore(tmp_path / "run", preset="kang").heads == "2.3"  # it finds the first run's attention

    file = tmp_path / "right" / f"{target.id}.npy"
    for values, cause in ((np.full((3, 3), np.nan), "finite"), (np.zeros((2, 3, 4)), "shape"), ([{}], "plain array")):
        np.save(file, values)
        jaxprobe("sketch", "rescore", planted, *flags).refused(file.name, cause)
    file.unlink()
    jaxprobe("sketch", "rescore", planted, *flags).refused(file.name)


@pytest.mark.full
def test_a_rung_takes_aligned_pictures(tiled, coco, tmp_path, monkeypatch):
    plant(monkeypatch)
    pictures = jp.sketch.read_targets(coco)[:2]
    for picture in pictures:
        picture.open().rotate(180).resize((120, 120), Image.NEAREST).save(tmp_path / f"{picture.id}.PNG")
    run = jp.sketch.ground(*tiled, pictures, heads="2.3", query_token="phrase", ladder={"turned": tmp_path}, draws=1)
    assert run.ladder.sel(measure="pointing").values.tolist() == [1, 0]
    Image.new("RGB", (60, 40)).save(tmp_path / "000.PNG")
    with pytest.raises(jp.InputError, match="would not align"):
        jp.sketch.ground(*tiled, pictures, ladder={"turned": tmp_path})


def copy_of(run, out, command="sketch ground", **identity):
    with RunFolder.claim(out, command, run.manifest["identity"] | identity) as folder:
        folder.finish(run.drop_attrs(deep=False).assign_attrs({k: v for k, v in run.attrs.items() if k != "manifest"}))
    return out


@pytest.mark.parametrize(
    ("low", "high", "p", "verdict"),
    [
        (0.1, 0.4, 0.01, " (95% interval +0.10 to +0.40), which is significantly above zero"),
        (0.1, 0.4, 0.2, " (95% interval +0.10 to +0.40), which is not shown to be above zero"),
        (np.nan, np.nan, np.nan, ", with too few pictures for a test"),
    ],
)
def test_the_opening_names_the_strongest_control_and_judges_a_baseline(planted, low, high, p, verdict):
    run = jp.open_run(planted).reindex(rival=["random_heads", "centre", "other_query", "clip"])
    for part, value in {"": 0.25, "_low": low, "_high": high, "_p": p}.items():
        run[f"advantage{part}"].loc["clip"] = value
    text = " ".join(sentences.of_grounding(run))
    assert "24 questions about 12 pictures" in text and f"the baseline `clip` is +0.25{verdict}." in text
    assert f"strongest control, random heads, is +{1 - pointing(run, 'random_heads'):.2f} (95% interval" in text


def test_the_report_fits_both_widths_with_hostile_names(planted, tmp_path, visit):
    names = {"category": [HOSTILE, "$^$", "a category with a very long name", "hat"], "rung": ["original", HOSTILE]}
    path = jp.write_report(copy_of(jp.open_run(planted).assign_coords(names), tmp_path / "run"))
    for width in WIDTHS:
        page = visit(path, width)
        page.click("summary")
        assert (too_wide(page), illegible(page), page.evaluate("window.ran")) == ([], [], None)
        assert page.locator("svg text:visible", has_text="$^$").count() and "</script>" in page.inner_text("header")
    assert page.locator("section:has(h2:text-is('By rung')) td", has_text=HOSTILE).count() == 1


def test_the_opening_of_one_picture_gives_its_point_and_box(tmp_path):
    found = {"heads": "2.1, 2.3", "point": "45.2, 15.0", "box": "30.0, 0.0, 60.0, 29.7"}
    with RunFolder.claim(tmp_path, "ground", {"settings": {"query_token": "last"}}) as folder:
        folder.finish(xr.Dataset(found))
    page = jp.write_report(tmp_path).read_text()
    assert "heads 2.1 and 2.3" in page and "The point is (45, 15), and the box runs from (30, 0) to (60, 30)." in page


def test_band_statistics_agree_with_scipy(planted, tmp_path):
    base, random = jp.open_run(planted).drop_dims(["layer", "head", "rank"]), np.random.default_rng(0)
    frequencies, folders = random.random((4, 10, 6)), []
    for index, (lineage, layers) in enumerate([("A", [3, 4]), ("A", [4, 5]), ("B", [7, 7]), ("B", [8, 9])]):
        run = base.assign(
            heads=("rank", [f"{layer}.{rank}" for rank, layer in enumerate(layers)]),
            frequency=(("layer", "head"), frequencies[index]),
            mass=(("layer", "head"), frequencies[index]),
        ).assign_attrs(lineage=lineage, weights=lineage, data="parts")
        run["by_category"] = run.by_category.copy(data=random.random(run.by_category.shape))
        folders.append(copy_of(run, tmp_path / str(index), examples=[{"image": index}]))
    lcs = random.random((1, 1, 4, 1))
    labels = {"readout": ["reply"], "condition": ["real"], "category": base.category.values[::-1], "metric": ["lcs"]}
    order = xr.Dataset({"by_category": xr.DataArray(lcs, labels)}, attrs={"manifest": base.manifest})
    copy_of(order, tmp_path / "order", "sketch order", weights="B")

    found = jaxprobe("sketch", "band", *folders, tmp_path / "order", band="none", out=tmp_path / "band", json=True).json
    assert list(found["depth"].values()) == pytest.approx([0.35, 0.45, 0.7, 0.85])
    assert found["spread_within"]["B"] == pytest.approx(scipy.stats.tstd([0.7, 0.85]))
    assert found["heads"]["0"] == ["3.0", "4.1"] and found["prior"]["0"] is None
    assert found["gap_between"] == pytest.approx(0.375)
    tops = [set(np.argsort(-own.ravel())[:10]) for own in frequencies]
    assert found["overlap"] == {"0 and 1": len(tops[0] & tops[1]), "2 and 3": len(tops[2] & tops[3])}
    r = scipy.stats.pearsonr(frequencies[0, 2:].ravel(), frequencies[1, 2:].ravel()).statistic
    assert found["frequency_correlation"]["0 and 1"] == pytest.approx(r)
    points = lcs.ravel()[::-1], run.by_category.sel(source="heads", measure="macc@0.1")
    assert list(found["pearson"]) == ["order (reply) and 2", "order (reply) and 3"]
    for name, test in (("pearson", scipy.stats.pearsonr), ("spearman", scipy.stats.spearmanr)):
        ours = found[name]["order (reply) and 3"], found[f"{name}_p"]["order (reply) and 3"]
        assert ours == pytest.approx(tuple(test(*points)))
    control = scipy.stats.pearsonr(points[0], run.by_category.sel(source="random_heads", measure="macc@0.1"))
    assert found["pearson_random_heads"]["order (reply) and 3"] == pytest.approx(control.statistic)
    page = (tmp_path / "band" / "report.html").read_text()
    assert "a depth of 0.30 to 0.90" in page and "controls in 4 of 4 runs" in page and "By pair of runs" in page
    assert f"against {control.statistic:.2f} for random heads" in page


def test_of_two_runs_on_the_same_pictures_the_one_that_grounds_counts(planted, tmp_path):
    run = jp.open_run(planted)
    idle = run.assign(heads=("rank", ["1.0"]), advantage_low=run.advantage_low * 0)
    other = copy_of(idle, tmp_path / "idle", examples=run.manifest["identity"]["examples"][1:])
    for folders in ([other, planted], [planted, other]):
        found = jp.sketch.band(folders, prior="none")
        assert (found.lineage_runs.item(), found.lineage_depth.item()) == (1, pytest.approx(2 / 3))


def test_the_band_as_a_prior_keeps_out_a_distractor(planted, tmp_path):
    """Six layers: layer 2 has the head that ignores the name, and layer 5 a fainter copy of the one that heeds it."""
    run, stored = jp.open_run(planted), stored_attention.StoredAttention.of_run(planted)
    deeper = tmp_path / "deeper"
    with RunFolder.claim(deeper, "sketch ground", run.manifest["identity"]) as folder:
        for number in range(12):
            chunk = stored.read("original", number)
            layers = [chunk.isel(query_token=[token] * 2) for token in (0, 1)]
            layers[0]["maps"] = layers[0].maps.copy(data=np.broadcast_to(np.eye(6, dtype="f2"), layers[0].maps.shape))
            layers[0]["mass"] = layers[0].mass * 0 + 9
            folder.save(f"attention original {number}", xr.concat(layers, "layer", data_vars="minimal"))
        attrs = {name: value for name, value in run.attrs.items() if name != "manifest"}
        folder.finish(run.drop_attrs(deep=False).assign_attrs(attrs | {"shape": [6, 6], "rungs": ["original"]}))
    anywhere = jp.sketch.rescore(deeper, tmp_path / "anywhere", draws=1)
    found = jp.sketch.band([tmp_path / "anywhere"], prior=(0.8, 1)).sel(run="anywhere", measure="pointing")
    assert jp.sketch.rescore(deeper, rank_by="masks", draws=1).heads == "5.3"
    assert anywhere.heads.item().startswith("2.") and found.without_prior == pointing(anywhere) < 0.5
    assert found.with_prior == 1 and found.prior_gain_low > 0
    shutil.rmtree(deeper)
    jaxprobe("sketch", "band", tmp_path / "anywhere", band="0.8,1", out=tmp_path / "band").refused(
        "stored in", "deeper"
    )


@pytest.fixture
def model(vlm_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"model": vlm_folder, "max_image_tokens": 4}


@pytest.mark.full
def test_the_commands_share_a_prefix_resume_and_hand_on_their_heads(vlm, model, coco, work):
    flags = model | {"data": coco, "limit": 3, "out": "run", "query_token": "phrase", "json": True}
    found = jaxprobe("sketch", "ground", save="heads.safetensors", **flags).json
    assert work["pictures"] == work["prefixes"] == 3 and found["questions"] == 6 and len(found["heads"]) == 3
    assert list(found["controls"]) == ["random_heads", "centre", "other_query"]
    for scores in (found, *found["controls"].values()):
        assert 0 <= scores["pointing"] <= 1 and list(scores["macc"]) == ["0.1", "0.3", "0.5"]
    again = jp.sketch.ground(*vlm, jp.sketch.read_targets(coco, limit=3), "run", query_token="phrase")
    assert pointing(again) == found["pointing"] and work["pictures"] == work["prefixes"] == 3

    picture = jp.sketch.read_targets(coco, limit=3)[0]
    name, looked = (
        picture.targets[1].name,
        next(stored_attention.StoredAttention.of_run("run").pictures("original", "")),
    )
    prompt = vlm[2](f"Where is the {name}?", picture.image)
    pattern = np.asarray(vlm[0].apply(vlm[1], prompt, capture=jp.Capture(pattern=True)).pattern)
    for token, group in (("last", prompt.last), ("phrase", prompt.span(name))):
        rows = pattern[:, :, group.positions[-1]][..., prompt.image.positions]
        np.testing.assert_allclose(looked.maps(token)[1].reshape(3, 6, 4), rows, rtol=2e-3, atol=1e-7)

    one = jaxprobe("ground", image=picture.image, query=name, heads="heads.safetensors", json=True, **model).json
    own = jp.sketch.locate(*vlm, picture.image, f"the {name}", heads="run")
    heads = np.transpose(head_sets.parse_heads(found["heads"]))
    np.testing.assert_allclose(own.grid, jp.sketch.locate(*vlm, picture.image, name, heads=heads.T.tolist()).grid)
    with pytest.warns(UserWarning, match="'to the left of the cat' have no effect"):
        placed = jp.sketch.locate(*vlm, picture.image, f"{name} to the left of the cat", heads=found["heads"])
    np.testing.assert_allclose(placed.grid, own.grid, atol=1e-6)
    assert (one["heads"], tuple(one["point"]), tuple(one["box"])) == (found["heads"], own.point, own.box)
    assert np.array_equal(Image.open(one["mask"]), own.mask) and np.array_equal(np.load(one["heatmap"]), own.heatmap)
    assert jp.HeadSet.load("heads.safetensors", vlm[0]).heads == head_sets.parse_heads(found["heads"])


def test_ablation_and_steering_equal_a_plain_pass(vlm, model, coco):
    flags = {"data": coco, "heads": "1.2,2.0", "scales": "0,3", "draws": 1, "limit": 2, "out": "run", "json": True}
    found, run = jaxprobe("sketch", "ablate", **flags, **model).json, jp.open_run("run")
    assert found["margin_change"]["chosen"] == pytest.approx(run.per_example.sel(set="chosen").mean("example").values)
    assert sorted(run.side.values) == ["Left", "Left", "Right", "Right"]
    page = Path("run/report.html").read_text()
    assert "heads 1.2 and 2.0 was multiplied by 0 and by 3 at every token" in page
    most = np.abs(found["margin_change"]["chosen"]).argmax()
    assert f"differs by {found['advantage']['random'][most]:+z.3f} from that for random heads" in page
    assert '["example","question","truth","reply","outcome",' in page
    assert f"wrong ({int((run.margin_per_example <= 0).sum())})" in page
    targets = {target.id: (picture, target) for picture in jp.sketch.read_targets(coco) for target in picture.targets}
    for name in run.example.values:
        picture, target = targets[name.removesuffix("/mirrored")]
        image = ImageOps.mirror(picture.open()) if name.endswith("mirrored") else picture.open()
        is_left = (np.asarray(image)[:, :30] == COLOURS[target.name]).all(-1).any()
        prompt = vlm[2](
            run.question.sel(example=name).item(), image, answers=["Left", "Right"][:: 1 if is_left else -1]
        )
        margins = []
        for scale in (1, 0, 3):
            mask = np.ones((3, 6))
            mask[[1, 2], [2, 0]] = scale
            margins.append(float(jp.margin(vlm[0].apply(vlm[1], prompt, jp.mask_heads(mask)))))
        np.testing.assert_allclose(
            run.per_example.sel(example=name, set="chosen"), np.subtract(margins[1:], margins[0]), atol=1e-4
        )
    # The last question's same-layer control is some other pair of heads in layers 1 and 2.
    masks = np.ones((6, 6, 3, 6))
    for first, second in np.ndindex(6, 6):
        masks[first, second, [1, 2], [first, second]] = 0
    others = np.delete(np.delete(masks, 2, 0), 0, 1).reshape(-1, 3, 6)
    changes = [float(jp.margin(vlm[0].apply(vlm[1], prompt, jp.mask_heads(mask)))) - margins[0] for mask in others]
    assert np.abs(np.array(changes) - float(run.per_example.sel(example=name, set="same_layer", scale=0))).min() < 1e-4
    means = run.per_example.mean("example")
    assert found["advantage"]["random"] == pytest.approx((means.sel(set="chosen") - means.sel(set="random")).values)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("sketch ground --band 0.1,0.2", "holds none"),
        ("sketch ground --band paper", "Vicuna and DeepSeek"),
        ("sketch ground --preset kong", "kang"),
        ("sketch ground --query-token first", "phrase"),
        ("sketch ground --heads 9.0", "no layer 9"),
        ("sketch ground --heads 2.0 --top 2", "names the heads"),
        ("sketch ground --rank-by masks --per-example", "own mask"),
        ("sketch ground --limit 1", "different pictures"),
        ("sketch ground --baseline centre=.", "another name"),
        ("sketch ground --ladder sketch", "sketch=DIR"),
        ("sketch ground --scenes 3", "COCO"),
        ("sketch ablate", "--save FILE"),
        ("sketch ablate --heads 2.0 --scales nan", "finite"),
        ("sketch ablate --heads nowhere", "not a list of heads"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(model, coco, words, cause, monkeypatch):
    monkeypatch.setattr("jaxprobe.cli.job.load_weights", None)
    jaxprobe(*words.split(), data=coco, **model).refused(cause)


def test_heads_for_other_weights_need_a_flag(vlm, planted, tmp_path):
    other = copy_of(jp.open_run(planted).assign_attrs(weights="other"), tmp_path / "other")
    with pytest.raises(jp.InputError, match="--allow-other-model"):
        head_sets.grounding_heads(vlm[0], other)
    assert head_sets.grounding_heads(vlm[0], other, allow_other_model=True).heads == ((2, 3),)


@pytest.mark.real
@needs_shared
def test_smolvlm_points_at_cocos_objects():
    loaded = jp.load("HuggingFaceTB/SmolVLM-500M-Instruct", max_image_tokens=64)
    run = jp.sketch.ground(*loaded, SHARED / "coco", query_token="phrase", draws=1)
    cell = {"rival": "other_query", "measure": "pointing"}
    assert run.advantage.sel(cell) >= 0.2 and run.advantage_low.sel(cell) > 0
    assert run.heads.values.tolist() == head_sets.grounding_heads(loaded[0]).names
