"""A drawn picture, for when the user has none at hand."""

from PIL import Image, ImageDraw

QUESTION = "Is the red circle on the left or the right? Answer with one word."


def draw_scene(mirrored: bool = False) -> Image.Image:
    """A red circle on the left and a blue square on the right, or the reverse."""
    scene = Image.new("RGB", (1024, 768), "white")
    pen = ImageDraw.Draw(scene)
    pen.ellipse((110, 254, 370, 514), fill="#d62728")
    pen.rectangle((664, 264, 904, 504), fill="#1f5fd6")
    scene = scene.resize((512, 384), Image.Resampling.LANCZOS)
    return scene.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else scene
