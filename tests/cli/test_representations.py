import csv
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch

import jaxprobe as jp
from jaxprobe.representations import census
from tests.cli.test_datasets import prompts_of
from tests.support.commands import jaxprobe
from tests.support.data import write_data
from tests.support.dictionaries import WRITTEN, write_dictionary
from tests.support.hooks import assert_close


@pytest.mark.parametrize("per_token", [None, pytest.param(True, marks=pytest.mark.full)])
def test_collected_files_are_read_without_us_and_resume(model, vlm, tmp_path, work, per_token):
    data, flags = write_data(tmp_path / "data", 18), {"at": "image", "layers": "0,1", "per_token": per_token}
    printed = jaxprobe("collect", **model, data=data, **flags, out="run", json=True).json
    expected = jp.collect(*vlm[:2], prompts_of(vlm, data), "resid_post", at="image", layers=[0, 1], per_token=per_token)
    files = sorted(Path("run/chunks").glob("activations-*.safetensors"))
    assert (printed["rows"], printed["files"], len(files)) == (len(expected), 2, 2)
    with Path("run/file.csv").open() as table:
        for row in csv.DictReader(table):
            arrays, index = safetensors.numpy.load_file(f"run/{row['file']}"), int(row["row"])
            assert_close(arrays["activations"][arrays["example"] == index], expected[expected.example == index])
    assert safetensors.torch.load_file(files[0])["layer"].tolist() == [0, 1]

    kept, written = files[0].stat().st_mtime_ns, files[1].read_bytes()
    files[1].write_bytes(written[:-5])
    assert jaxprobe("collect", **model, data=data, **flags, out="run", json=True).json == printed
    assert files[0].stat().st_mtime_ns == kept
    assert_close(*(safetensors.numpy.load(own)["activations"] for own in (files[1].read_bytes(), written)), 0)


@pytest.mark.full
def test_a_probe_reads_a_word_and_steers_each_example_by_a_fold_that_lacks_it(model, vlm, tmp_path):
    data = write_data(tmp_path / "data", 20, Animal=lambda index: ["cat", "Dog", "dog "][(index >= 10) + (index > 15)])
    flags = {
        "label": "animal",
        "at": "text",
        "layers": "0,1",
        "steer": True,
        "save": "dog.safetensors",
        "towards": "DOG",
    }
    printed = jaxprobe("probe", **model, data=data, **flags, out="run", json=True).json
    prompts, labels = prompts_of(vlm, data), ["cat"] * 10 + ["Dog"] * 10
    activations = jp.collect(*vlm[:2], prompts, "resid_post", at=lambda own: own.text & ~own.reply, layers=[0, 1])
    probe = jp.fit_probe(activations, labels, np.arange(20) % 10)
    assert (
        printed["accuracy"]["probe"] == probe.scores.accuracy[0].values.tolist()
        and printed["accuracy"]["probe"][0] > 0.9
    )
    assert_close(
        jp.Direction.load("dog.safetensors", vlm[0]).vector, probe.direction(vlm[0], "Dog", at="text").vector, 1e-3
    )

    others = probe.folds != probe.folds[0]
    towards = jp.fit_probe(activations[others], np.array(labels)[others]).direction(vlm[0], "Dog", 1, "text")
    margins = [
        jp.margin(vlm[0].apply(vlm[1], prompts[0], own))
        for own in (None, towards.edit(prompts[0], prompts[0].text & ~prompts[0].reply))
    ]
    assert_close(jp.open_run("run").steered_per_example[0, 1], margins[1] - margins[0], 1e-3)
    assert "held-out accuracy" in Path("run/report.html").read_text()
    assert "shuffled" in jaxprobe("probe", **model, data=data, **flags, out="run").out


@pytest.mark.full
@pytest.mark.parametrize("name", ["sae_lens/topk", "sparsify/transcoder/layers.1.mlp"])
def test_features_equal_a_count_by_hand(model, vlm, tmp_path, monkeypatch, name):
    monkeypatch.setattr(census, "_MOST_TOKENS", 8)
    data, dictionary = write_data(tmp_path / "data", 18, lengths=3), jp.Dictionary.load(WRITTEN / name, vlm[0])
    printed = jaxprobe("features", **model, data=data, dictionary=WRITTEN / name, top=4, out="run", json=True).json
    x, y = (
        jp.collect(*vlm[:2], prompts_of(vlm, data), site, at="prompt", layers=1, per_token=True)[:, 0]
        for site in (dictionary.site, dictionary.output_site)
    )
    features = np.asarray(dictionary.encode(x))
    errors = np.asarray(dictionary.decode(features, x)) - y.values
    for kind, tops, own in (("image", "patches", x.image >= 0), ("text", "words", (x.image < 0) & (x.position > 0))):
        explained = 1 - np.mean(errors[own] ** 2) / y.values[own].var(0).mean()
        assert printed["explained_variance"][kind] == pytest.approx(explained, rel=1e-4)
        assert printed["active_features"][kind] == pytest.approx(np.mean((features[own] > 0).sum(1)))
        for feature, text in zip(printed["feature"], printed[tops], strict=True):
            rows = [np.where(own & (x.example == index), features[:, feature], -1).argmax() for index in range(18)]
            sources = (x.example % 9 if kind == "image" else x.piece).values[rows]  # two questions share each picture
            peaks = [features[rows, feature][sources == source].max() for source in set(sources)]
            expected = [f"{peak:.3g}" for peak in sorted(peaks, reverse=True)[:6] if peak > 0]
            assert [line.rpartition("(")[2][:-1] for line in text.split("\n")[1:]] == expected
    assert len(printed["feature"]) == 4 and 'class="illustration"' in Path("run/report.html").read_text()


@pytest.mark.full
def test_a_planted_feature_shows_its_word_and_its_patch(model, vlm, tmp_path):
    data = write_data(tmp_path / "data", 4, prompt=lambda index: "Is a<u> dog?" if index else "Is a<u> cat here?")
    for site, width, wanted in (("resid_pre", 36, "&lt;u&gt;[ cat]"), ("vision_resid_post", 24, "row-1 at")):
        x = jp.collect(*vlm[:2], prompts_of(vlm, data)[0], site, layers=0, per_token=True)[:, 0]
        token = x[x.piece == " cat"][0] if width == 36 else x[np.linalg.norm(x.values, axis=1).argmax()]
        unit = token.values[None] / np.linalg.norm(token.values) ** 2
        folder = write_dictionary(tmp_path / site, unit, np.array([-0.95]), unit)
        done = jaxprobe(
            "features", **model, data=data, dictionary=folder, site=site, layer=0, features="0", out=f"{site}-run"
        )
        place = (
            ""
            if width == 36
            else " " + ", ".join(f"{float(token[edge]):.0f}" for edge in ("left", "top", "right", "bottom"))
        )
        page = Path(f"{site}-run/report.html").read_text()
        assert wanted + place in page and "explains under 50%" in done.out
        assert "<u>" not in page


@pytest.mark.full
def test_a_row_s_answer_is_collected_only_when_asked_for(model, tmp_path):
    data = write_data(
        tmp_path / "data", 2, answer=lambda index: "on the left side" + " of it" * index, versus=lambda _: None
    )
    counts = []
    for at in ("text", "text+reply"):
        assert jaxprobe("collect", **model, data=data, at=at, layers=0, per_token=True, out=at).code == 0
        counts.append(np.bincount(safetensors.numpy.load_file(next(Path(at).glob("chunks/act*")))["example"]))
    assert counts[0][0] == counts[0][1] < counts[1][0] < counts[1][1]


def test_mistakes_are_refused_before_any_work(model, tmp_path, work):
    data = write_data(tmp_path / "data", 12, side=lambda index: "ab"[index % 2], gap=lambda index: "x" * (index % 2))
    given, dictionary = model | {"data": data}, WRITTEN / "sae_lens/topk"
    jaxprobe("collect", **model).refused("Give --data")
    jaxprobe("collect", **given, site="pattern").refused("column for each token")
    jaxprobe("collect", **given, site="vision_z", at="last").refused("holds no patch")
    jaxprobe("probe", **given, label="size").refused("no column 'size' to probe for", "side")
    jaxprobe("probe", **given, label="gap").refused("Line 1 has no gap")
    jaxprobe("probe", **given, label="side").refused("only 3 of the groups")
    jaxprobe("probe", **given, label="side", folds=3, save="a.safetensors").refused("--towards", "a, b")
    jaxprobe("probe", **given, label="side", folds=3, site="z", save="a.safetensors").refused("this probe reads z")
    jaxprobe("features", **given, dictionary=dictionary, site="z").refused("z has 48")
    jaxprobe("features", **given, dictionary=dictionary, features="3,12").refused("no feature 12")
    assert not work and not Path("runs").exists()
