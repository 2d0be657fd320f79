import io

import numpy as np
import pytest
from PIL import Image

import jaxprobe as jp
from jaxprobe.studies.overlays.annotating import Exchange

BOX = jp.overlays.Stroke("box", ((20, 30), (140, 120)), text="cat", color="red")


def results_around(overlay, text="cat"):
    transcript = jp.overlays.Transcript("0" * 64, "unit", "top-left", (Exchange(text, text, (text,)),))
    region = jp.overlays.Region(1, text, "answer", tuple(np.array([20, 30, 140, 361 / 3])), (80.0, 75.5))
    return jp.overlays.Annotation(overlay, transcript, 1), jp.overlays.Explanation(overlay, (region,), ((1, 0), (2, 1)))


def test_a_repr_says_what_the_result_holds():
    overlay = jp.overlays.Overlay.on("photo.png", [BOX], prompt="Where?", answer="Left", warnings=("Cut.",))
    annotation, explanation = results_around(overlay)
    assert repr(BOX) == "Stroke('box', ((20.0, 30.0), (140.0, 120.0)), text='cat', color='red')"
    assert repr(overlay) == "Overlay(401x301 pixels, 1 stroke, prompt='Where?', answer='Left', 1 warning)"
    assert repr(jp.overlays.Overlay.on("photo.png")) == "Overlay(401x301 pixels, 0 strokes)"
    assert repr(annotation) == f"Annotation({overlay!r}, 1 exchange, new_strokes=1)"
    assert repr(annotation.transcript) == "Transcript(1 exchange, frame='unit', origin='top-left')"
    assert repr(explanation) == f"Explanation({overlay!r}, 1 region, 2 heads)"
    (region,) = explanation.regions
    assert repr(region) == "Region(1, 'cat', named_in='answer', box=(20, 30, 140, 120.333), point=(80, 75.5))"


@pytest.mark.parametrize("text", ["word " * 500, "line\n\u2028\x00" * 500], ids=["words", "lines"])
def test_a_repr_is_one_short_line_however_much_there_is(text):
    curve = jp.overlays.Stroke("curve", tuple((x, x % 7) for x in range(300)), text, text)
    ellipse = jp.overlays.Stroke("ellipse", ((1234.56, 1234.56),), text, text, "rgb(255,255,255)", 9, 9, (123.45, 67.8))
    overlay = jp.overlays.Overlay.on("photo.png", [curve] * 500, prompt=text, answer=text, warnings=(text,) * 50)
    annotation, explanation = results_around(overlay, text)
    transcript = annotation.transcript
    results = [
        curve,
        ellipse,
        overlay,
        annotation,
        transcript,
        *transcript.exchanges,
        explanation,
        *explanation.regions,
    ]
    for result in results:
        assert len(repr(result)) < 200 and repr(result).isprintable()
    assert "300 points" in repr(curve)


def test_a_notebook_gets_the_picture_with_its_strokes():
    overlay = jp.overlays.Overlay.on("photo.png", [BOX])
    for result in (overlay, *results_around(overlay)):
        shown = Image.open(io.BytesIO(result._repr_png_()))
        assert shown.format == "PNG" and shown.tobytes() == overlay.flattened().tobytes() != overlay.image.tobytes()


def test_a_notebook_gets_a_large_picture_scaled_down():
    overlay = jp.overlays.Overlay.on(Image.new("RGB", (2048, 512)), [BOX])
    assert Image.open(io.BytesIO(overlay._repr_png_())).size == (1024, 256) and overlay.image.size == (2048, 512)
