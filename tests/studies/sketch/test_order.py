import itertools
import json
import re
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import xarray as xr

import jaxprobe as jp
from jaxprobe.runs.examples import picture_of
from jaxprobe.studies.sketch import sentences
from jaxprobe.studies.sketch.order_study import likeliest
from jaxprobe.studies.sketch.order_trials import design, summary
from jaxprobe.studies.sketch.orders import chance_scores
from tests.support.checkpoints import SHARED, needs_shared
from tests.support.commands import jaxprobe
from tests.support.hosted import Fault, images_of, mock_server, text_of
from tests.support.sketches import write_spg

ORDERS = {"cup": ("body", "handle"), "tea_pot": ("body", "spout", "lid"), "tree": ("trunk", "crown")}


@pytest.fixture(scope="module")
def spg(tmp_path_factory):
    return write_spg(tmp_path_factory.mktemp("spg"))


@pytest.fixture(autouse=True)
def own_reply_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def listed(request):
    return re.search(r"shuffled: (.*?)\.", text_of(request))[1]


def knows_with_a_picture(request):
    own = next(order for order in ORDERS.values() if set(order) == set(listed(request).split(", ")))
    return ", ".join(own) if images_of(request) else listed(request)


@pytest.mark.parametrize(
    ("order", "scores"),
    [
        ("abcd", (1, 1, 1)),
        ("dcba", (0, 1 / 4, 0)),
        ("bcda", (1 / 2, 3 / 4, 1 / 2)),
        ("bacd", (1 / 2, 3 / 4, 5 / 6)),
        ("ac", (1 / 2, 1 / 2, 1 / 6)),
        ("abxcd", (4 / 5, 4 / 5, 1)),
        ("", (0, 0, 0)),
    ],
)
def test_scores_of_worked_examples(order, scores):
    assert jp.sketch.order_scores(order, "abcd") == pytest.approx(scores)


def test_pair_is_kendalls_tau_and_chance_is_the_worked_mean():
    random = np.random.default_rng(0)
    for count in range(2, 12):
        order = random.permutation(count)
        tau = scipy.stats.kendalltau(order, range(count)).statistic
        assert jp.sketch.order_scores(order, range(count)).pair == pytest.approx((tau + 1) / 2)
    assert chance_scores(2) == pytest.approx((1 / 2, 3 / 4, 1 / 2))
    assert chance_scores(3) == pytest.approx((4 / 9, 2 / 3, 1 / 2))


@pytest.mark.parametrize(
    ("reply", "parts", "expected"),
    [
        ("Body, then the HANDLES.", "handle|body", "body|handle"),
        ('```json\n["body", "handle"]\n```', "handle|body", "body|handle"),
        ("Given the parts handle, body, the order is: body -> handle", "handle|body", "body|handle"),
        ("Parts: handle, body\nOrder: body, handle\nThe handle hangs on the body.", "handle|body", "body|handle"),
        ("For handle and body:\n1. **Body** - holds the lid\n2. Handle\n3) lid", "lid|handle|body", "body|handle|lid"),
        ("Parts:\n- handle\n- body\n\nDrawing order:\n- body\n- handle", "handle|body", "body|handle"),
        ("Parts:\n1. handle\n2. body\n\nOrder: body, handle", "handle|body", "body|handle"),
        ("Parts: handle, body. A person would draw the body first, then the handle.", "handle|body", "body|handle"),
        ("Body, handle.\n\nWhy:\n- The handle goes on last\n- The body gives the shape", "body|handle", "body|handle"),
        ("- body (before the lid)\n- handle\n- lid", "lid|handle|body", "body|handle|lid"),
        ("<think>handle, body</think>I start with the body and add a handle", "handle|body", "body|handle"),
        (
            "decoration on wings; body, head; wings",
            "wings|body,head|decoration on wings",
            "decoration on wings|body,head|wings",
        ),
        ("keyboard, hot gas, point", "piont|hot-gas|keyborad", "keyborad|hot-gas|piont"),
        ("leaves, branches", "branch|leaf", "leaf|branch"),
        ("body and wings", "front wings|body", "body|front wings"),
        ("wings, body", "front wings|body|tail wings", "body"),
        ("An ice cream: tube, cream", "cream or ornament|Sweet tube", "Sweet tube|cream or ornament"),
        ("Order: body, handle. (Shuffled: handle, body)", "handle|body", "body|handle"),
        ("Given the parts handle and body, I draw the body first, then the handle.", "handle|body", "body|handle"),
        ("The order of the parts: handle, body. The body hides the handle.", "handle|body", "handle|body"),
        ("body, body, body", "handle|body", "body"),
        ("Somebody drew a candle near a bear.", "handle|body|ear", ""),
    ],
)
def test_replies_are_parsed_tolerantly(reply, parts, expected):
    assert "|".join(jp.sketch.parse_order(reply, parts.split("|"), "ice cream")) == expected


@needs_shared
def test_any_order_of_spgs_names_survives_parsing():
    random = np.random.default_rng(0)
    for file in (SHARED / "spg" / "group_id").iterdir():
        names = [line.strip() for line in file.read_text().strip().splitlines()]
        for joint in (", ", "; ", "\n", " then ") * 3:
            order = tuple(random.permutation(names).tolist())
            assert jp.sketch.parse_order(joint.join(order), names, file.stem) == order


def test_consensus_counts_among_sketches_with_the_same_parts(spg, tmp_path):
    found = jaxprobe("sketch", "consensus", data=spg, json=True, out=tmp_path / "run").json
    assert {name: (tuple(own["order"]), own["agreement"]) for name, own in found.items()} == {
        "cup": (ORDERS["cup"], 5 / 6),
        "tea_pot": (ORDERS["tea_pot"], 6 / 9),
        "tree": (ORDERS["tree"], 1),
    }
    page = (tmp_path / "run" / "report.html").read_text()
    assert "Human consensus" in page and "The mean agreement is 83%, where a random order matches 39%." in page
    assert "from 67% for <code>tea_pot</code> to 100% for <code>tree</code>" in page
    (tmp_path / "cat.ndjson").write_text(json.dumps({"word": "cat", "drawing": [[[0], [0]]]}))
    jaxprobe("sketch", "consensus", data=tmp_path / "cat.ndjson").refused("labelled by part")


@needs_shared
@pytest.mark.full
def test_spg_agrees_as_the_paper_describes():
    found = jaxprobe("sketch", "consensus", data=SHARED / "spg", json=True).json
    percent = [round(100 * found[name]["agreement"]) for name in ("airplane", "suitcase", "coffee_cup", "pig")]
    assert percent == [90, 95, 97, 32]
    assert {own["sketches"] for own in found.values()} == {800}


@pytest.mark.parametrize("seed", range(3))
def test_an_items_trials_differ_only_in_their_picture(spg, seed):
    trials = design(spg, seed=seed).trials
    real = {trial.item: trial for trial in trials if trial.condition == "real"}
    owner = {trial.image: trial.item.category for trial in real.values()}
    for trial in trials:
        assert trial.prompt == real[trial.item].prompt and ", ".join(trial.listed) in trial.prompt
        assert (trial.drawn == ORDERS[trial.item.category]) == (trial.condition != "off_consensus")
        assert trial.condition != "mismatched" or owner[trial.image] != trial.item.category
    assert Counter(trial.condition for trial in trials)["off_consensus"] == 4
    assert len({trial.listed for trial in real.values() if trial.item.category == "tea_pot"}) == 6
    limited = design(spg, limit=4, controls=(), off_consensus=0, seed=seed).trials
    assert [trial.item.category for trial in limited] == ["cup", "cup", "tea_pot", "tree"]


def test_statistics_match_a_loop_and_scipy(tmp_path):
    random, names = np.random.default_rng(0), {f"c{index:02}": list("abc") for index in range(12)}
    labels = {name: [[0, 1, 2]] * random.integers(4, 7) + [[2, 1, 0]] * random.integers(1, 4) for name in names}
    planned = design(write_spg(tmp_path, names, labels))
    answers = [[tuple(random.permutation(list("abc"))[: random.integers(2, 5)]) for _ in "12"] for _ in planned.trials]
    result = summary(planned, {"reply": answers}).sel(readout="reply", metric="lcs")

    def means(condition, measure=lambda order, trial: jp.sketch.order_scores(order, "abc").lcs):
        values = {name: [] for name in names}
        for trial, runs in zip(planned.trials, answers, strict=True):
            values[trial.item.category] += [measure(order, trial) for order in runs if trial.condition == condition]
        return np.array([np.mean(own) for own in values.values()])

    real = result.sel(condition="real")
    np.testing.assert_allclose(real.by_category, means("real"))
    assert real.score_low < real.score == pytest.approx(means("real").mean())
    assert real.failure_rate == pytest.approx(means("real", lambda order, _: len(order) < 3).mean())
    assert real.copy_rate == pytest.approx(means("real", lambda order, trial: order == trial.listed).mean())
    for control in ("blank", "no_image", "mismatched"):
        own = result.sel(control=control)
        assert own.difference == pytest.approx((means("real") - means(control)).mean())
        assert own.difference_p == pytest.approx(scipy.stats.ttest_rel(means("real"), means(control)).pvalue)
    agreement = [own.count([0, 1, 2]) / len(own) for own in labels.values()]
    pearson = scipy.stats.pearsonr(means("real"), agreement)
    assert (result.correlation, result.correlation_p) == pytest.approx(tuple(pearson))

    # One model reads each sketch's own order, and the other knows only the convention.
    orders = {"reply": [[t.drawn] for t in planned.trials], "likelihood": [[t.item.parts] for t in planned.trials]}
    known = summary(planned, orders).sel(metric="pair")
    assert known.off_consensus_gain.values.tolist() == known.off_consensus_own.values.tolist() == [1, 0]
    assert known.off_consensus_gain_p.values.tolist() == [0, 1]
    assert not any("beat chance" in note for note in known.notes)


@pytest.mark.parametrize("count", [2, 5, 8])
def test_the_search_finds_a_planted_order_and_scores_none_twice(count):
    planted, seen = np.random.default_rng(count).permutation(list("abcdefgh"[:count])).tolist(), []

    def logprobs(orders):
        seen.extend(orders)
        return [jp.sketch.order_scores(order, planted).pair for order in orders]

    assert list(likeliest(sorted(planted, reverse=True), logprobs)) == planted
    assert len(set(seen)) == len(seen) < 1000


@pytest.mark.full
def test_the_command_scores_both_readouts_of_a_local_model(vlm_folder, spg, tmp_path):
    flags = {"model": vlm_folder, "max_image_tokens": 4, "data": spg, "out": tmp_path / "run", "max_new_tokens": 2}
    printed = jaxprobe("sketch", "order", limit=1, controls="none", off_consensus=0, json=True, **flags).json
    run = jp.open_run(tmp_path / "run")
    for readout in ("reply", "likelihood"):
        order = [part for part in run[f"{readout}_order"].item().split(" > ") if part]
        assert printed["score"][readout]["real"] == jp.sketch.order_scores(order, ORDERS["cup"])._asdict()
    assert printed["failure_rate"]["likelihood"]["real"] == 0


@pytest.mark.full
def test_shared_work_gives_what_one_prompt_at_a_time_gives(vlm, vlm_folder, spg, tmp_path, work):
    model, params, processor = vlm
    choices = {"per_category": 2, "off_consensus": 1, "prompt": "{parts}"}
    result = jp.sketch.order(*vlm, spg, tmp_path / "run", max_new_tokens=3, **choices)
    assert work["pictures"] == 6 + 2 + 1  # the items, those off consensus, and the blank
    for row, trial in enumerate(design(spg, **choices).trials):
        orders = list(itertools.permutations(trial.listed))
        prompt = processor(trial.prompt, picture_of(trial.image), answers=[", ".join(one) + "." for one in orders])
        assert result.likelihood_order[row] == " > ".join(orders[np.argmax(model.apply(params, prompt).logprobs)])
        if row % 3 == 0:
            alone = processor(trial.prompt, picture_of(trial.image))
            assert result.reply[row] == jp.generate(model, params, alone, max_new_tokens=3).text
    assert len(set(result.reply.values)) > 1

    work.clear()
    flags = {"model": vlm_folder, "max_image_tokens": 4, "data": spg, "out": tmp_path / "run", "max_new_tokens": 3}
    printed = jaxprobe("sketch", "order", json=True, **flags, **choices).json
    assert printed["score"]["likelihood"]["real"]["lcs"] == result.score.loc["likelihood", "real", "lcs"]
    assert work["pictures"] <= 3  # the command resumed that run, and drew three examples for its report
    jaxprobe("sketch", "order", seed=1, **flags, **choices).refused("another run")


@pytest.mark.full
def test_a_hosted_run_resumes_from_its_replies_and_keeps_no_key(spg, tmp_path, monkeypatch):
    monkeypatch.setenv("MOCK_KEY", "dummy-key-0123456789")
    calls = itertools.count()

    def answer(request):
        if "temperature" in request:
            return Fault(400, "temperature is not supported")
        return Fault(400, "Out of credit.") if next(calls) == 20 else knows_with_a_picture(request)

    with mock_server(answer) as server:
        flags = {"model": "mock", "base_url": server.url, "api_key_env": "MOCK_KEY", "data": spg, "per_category": 2}
        flags |= {"controls": "no-image", "off_consensus": 0, "out": tmp_path / "run"}
        jaxprobe("sketch", "order", **flags).refused("Out of credit", "repeat the command")
        printed = jaxprobe("sketch", "order", json=True, **flags).json
        asked = len(server.requests)
        assert "real - no_image" in jaxprobe("sketch", "order", **flags).out and len(server.requests) == asked
    assert next(calls) == 6 * 2 * 3 + 1
    assert printed["score"]["reply"]["real"] == {"edit": 1, "lcs": 1, "pair": 1}
    assert printed["score"]["reply"]["no_image"] == pytest.approx(printed["copying"])
    assert printed["copy_rate"]["reply"]["no_image"] == 1 and "rejected the temperature" in printed["notes"][-1]
    assert not any(b"dummy-key" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_a_model_that_copies_is_at_chance_and_the_report_says_so(spg, tmp_path):
    pots = [sketch for sketch in jp.sketch.read_sketches(spg) if sketch.category == "tea_pot"]
    with mock_server(lambda request: f"<b>{listed(request)}") as server:
        model = jp.HostedModel("mock", server.url)
        result = jp.sketch.order_hosted(model, pots, tmp_path / "run", runs=1, controls=())
    xr.testing.assert_allclose(result.score.squeeze(drop=True), result.chance)
    page = jp.write_report(tmp_path / "run").read_text()
    assert "repeats the shuffled list for 100%" in page and "not shown to beat chance" in page
    assert "<b>body" not in page and "No control picture was shown" in page and "so it beats chance" not in page
    table = json.loads(re.search(r'id="examples".*?application/json">(.*?)</script>', page, re.S)[1])
    rows = [dict(zip(table["names"], row, strict=True)) for row in zip(*table["columns"], strict=True)]
    assert all(row["reply"].removeprefix("<b>") in row["question"] for row in rows) and min(table["pictures"]) == 0
    for row in rows:
        assert (row["outcome"] == "right") == (row["reply"] == "<b>" + row["truth"].replace(" > ", ", "))
    assert [rows[end]["outcome"] for end in (0, -1)] == ["wrong", "right"]


@pytest.mark.parametrize(
    ("low", "p", "verdict"),
    [
        (0.1, 0.01, "+0.30 (95% interval +0.10 to +0.50), so it beats chance. It beats every control"),
        (0.1, 0.2, "so it beats chance. It is not shown to do better than with no picture."),
        (-0.1, 0.2, "+0.30 (95% interval -0.10 to +0.50). It is not shown to do better than with a blank canvas or no"),
        (np.nan, np.nan, "+0.30. There are too few categories"),
    ],
)
def test_the_opening_claims_only_what_the_intervals_and_tests_support(low, p, verdict):
    values = {"score": 0.8, "score_low": low + 0.6, "score_high": 0.9, "correlation": np.nan}
    values |= {"over_copying": 0.3, "over_copying_low": low, "over_copying_high": 0.5, "difference": 0.2}
    values |= {"difference_low": ("control", [low] * 2), "difference_p_adjusted": ("control", [0.01, p])}
    labels = {"readout": ["reply"], "metric": ["pair"], "condition": ["real", "blank", "no_image"]}
    result = xr.Dataset(values, {"control": ["blank", "no_image"]}).expand_dims(labels)
    text = " ".join(sentences.of_order(result.assign(sketches=50, categories=10)))
    assert "50 sketches of 10 categories" in text and "has a Pair of 0.80" in text and verdict in text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"controls": "blanks"}, "Did you mean 'blank'"),
        ({"readouts": "likely"}, "Unknown readout"),
        ({"prompt": "Order them."}, "{parts}"),
        ({"limit": 1}, "two categories"),
        ({"runs": 2}, "--runs is for hosted"),
        ({"concurrency": 2}, "--concurrency is for hosted"),
        ({"max_new_tokens": 10**6}, "context length"),
        ({"base_url": True, "dtype": "float32"}, "--dtype is for local"),
        ({"base_url": True, "readouts": "likelihood"}, "one readout"),
    ],
)
def test_mistakes_are_refused_before_any_work(vlm_folder, spg, tmp_path, monkeypatch, flags, cause):
    monkeypatch.setattr("jaxprobe.cli.job.load_weights", None)
    with mock_server([]) as server:
        flags = flags | ({"base_url": server.url} if "base_url" in flags else {"max_image_tokens": 4})
        jaxprobe("sketch", "order", model=vlm_folder, data=spg, out=tmp_path / "run", **flags).refused(cause)
    assert server.requests == [] and not (tmp_path / "run").exists()
