"""Pictures with things to find in them, from sketches or COCO, and the ladder of pictures that align with them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool
from PIL import Image

from jaxprobe.errors import InputError
from jaxprobe.grounding.coco import CocoImage, Instance, holds_coco, read_coco
from jaxprobe.prompts.images import image_digest, load_image
from jaxprobe.runs.examples import Drawn
from jaxprobe.studies.sketch.drawing import SIZE, MaskStyle, Sketch, compose_scenes, drawn_sketch, part_mask
from jaxprobe.studies.sketch.readers import holds_sketches, read_sketches
from jaxprobe.util.files import File, as_path, digest
from jaxprobe.util.text import short_repr

_LEAST_AREA = 0.01  # of a photo
_SCENE_POOL = 800  # sketches of one category that scenes are composed from
_ABSENT = 2  # questions a picture
_SMALL_WORDS = frozenset(("and", "of", "on", "or", "the"))

ORIGINAL = "original"
_GREYSCALE = ("greyscale", "grayscale")
_ASPECT_TOLERANCE = 0.02

Ladder = Mapping[str, File | None]


@dataclass(frozen=True, eq=False)
class Target:
    """A part or an object to ask about.

    Attributes:
        id: The picture's id, a slash and the name, in letters that any file system takes.
        name: The part's name, or the object's class.
        phrase: The words for it, such as "the wing of the airplane".
        mask: `mask("strokes")` or `mask("filled")` gives its pixels. It is None for something that is absent.
    """

    id: str
    name: str
    phrase: str
    category: str  # a part's object, or an object's class
    mask: Callable[[MaskStyle], Bool[np.ndarray, "height width"]] | None = field(repr=False)

    @property
    def question(self) -> str:
        """The question that asks where it is."""
        return f"Where is {self.phrase}?"


@dataclass(frozen=True, eq=False)
class LabelledPicture:
    """A picture with the things to find in it.

    Attributes:
        id: Its name, in letters that any file system takes.
        size: Its width and height in pixels.
        targets: The parts or objects to ask about.
    """

    id: str
    image: Path | Drawn
    size: tuple[int, int]
    kind: str  # "parts", "scenes", "composed scenes" or "photos"
    targets: tuple[Target, ...]
    owner: str | None  # the object whose parts the targets are
    may_hold: frozenset[str] = field(repr=False)  # names that cannot be taken as absent
    labels: str = field(repr=False)  # a digest of what decides the masks

    def open(self) -> Image.Image:
        """Draws or loads the picture."""
        return self.image.draw() if isinstance(self.image, Drawn) else load_image(self.image)

    def __repr__(self) -> str:
        return short_repr(self, id=self.id, size=self.size, targets=[own.name for own in self.targets])


def read_targets(
    path: File,
    *,
    names: File | None = None,
    tidy: bool = False,
    scenes: int | None = None,
    limit: int | None = None,
    seed: int = 0,
) -> list[LabelledPicture]:
    """Reads the pictures of a grounding dataset, each with the parts or objects to ask about and their true masks.

    A sketch needs two labelled parts. A photo needs two objects that are alone in their class and cover over 1% of it.

    A COCO file may hold 1 GiB, with polygons, run lengths or only boxes. For `annotations/instances_val2017.json`,
    photos are looked for in `val2017`, `images/val2017`, `images`, `data` and the folder itself, first beside
    `annotations` and then within it.

    Args:
        path: Sketches, as for `read_sketches`, or a COCO instances file.
        names: The folder of SPG's part names, if they are not beside the sketches.
        tidy: Use plainer, model-labelled words for SPG's parts, such as "hands" for "piont".
        scenes: Compose this many scenes from the single sketches, and ask about their objects.
        limit: Take a sample of this many pictures, spread evenly over SPG's categories.
        seed: The seed for the sample and the scenes.

    Returns:
        The pictures, which `ground` and `ablate` take as `data`. Each has an `id`, a `size`, `open()` and `targets`. A
        target has an `id`, a `name`, a `phrase`, a `question` and `mask(style)`.

    Example:
        ```python
        picture = jp.sketch.read_targets("spg", limit=3)[0]
        for target in picture.targets:
            print(target.question, target.mask("strokes").mean())
        ```
    """
    if limit is not None and limit < 1:
        raise InputError(f"The limit is {limit}. Give 1 or more.")
    if not as_path(path).exists():
        raise InputError(f"There is no {path}. Give a folder of SPG or FS-COCO-Seg, or a COCO instances file.")
    if holds_coco(path) and not holds_sketches(path):
        if names or tidy or scenes:
            raise InputError("--names, --tidy and --scenes are for sketches, and this is COCO. Leave them out.")
        images = [image for image in read_coco(path) if len(_distinct_objects(image)) > 1]
        pictures = [_of_photo(image) for image in _sample([images], limit, seed)]
    else:
        sketches = read_sketches(path, names, tidy, per_category=_SCENE_POOL if scenes else None)
        if scenes is not None:
            pictures = _of_sketches(compose_scenes(sketches, scenes, seed)[:limit], "composed scenes", None, seed)
        elif any(sketch.kind == "object" for sketch in sketches):
            raise InputError(
                f"The sketches in {path} have no labelled parts. Add --scenes N to compose scenes of them."
            )
        else:
            are_scenes = any(sketch.kind == "scene" for sketch in sketches)
            pictures = _of_sketches(sketches, "scenes" if are_scenes else "parts", limit, seed)
    if not pictures:
        raise InputError(
            f"{path} has nothing to ask about. A sketch needs two labelled parts; a photo needs two objects that are "
            f"alone in their class and cover over {_LEAST_AREA:.0%} of it."
        )
    ids = Counter(target.id for picture in pictures for target in picture.targets)
    if ids.most_common(1)[0][1] > 1:
        raise InputError(f"Two targets in {path} are both called {ids.most_common(1)[0][0]}. Rename one's picture.")
    return pictures


def with_absent(pictures: Sequence[LabelledPicture], seed: int) -> list[LabelledPicture]:
    """Each picture also asked about names from other pictures that share no word with anything it may hold."""
    asked = Counter(target.name for picture in pictures for target in picture.targets)
    words = {name: _words([name]) for name in asked}
    random, extended = np.random.default_rng(seed), []
    for picture in pictures:
        own = _words(picture.may_hold)
        foreign = [name for name in asked if not words[name] & own]
        # As often as each is truly there, so that a name's rarity does not give it away.
        order = np.argsort([random.exponential() / asked[name] for name in foreign])
        absent = [_target(picture.id, foreign[index], picture.owner, None) for index in order[:_ABSENT]]
        extended.append(replace(picture, targets=(*picture.targets, *absent)))
    if all(target.mask for picture in extended for target in picture.targets):
        raise InputError("The presence score needs names that some pictures lack. Give data with more categories.")
    return extended


def _of_sketches(sketches: Sequence[Sketch], kind: str, limit: int | None, seed: int) -> list[LabelledPicture]:
    by_category: dict[str, list[Sketch]] = {}
    for sketch in sketches:
        if len(sketch.parts) >= (2 if kind == "parts" else 1):
            by_category.setdefault(sketch.category, []).append(sketch)
    known = {category: {part for each in own for part in each.parts} for category, own in by_category.items()}
    pictures = []
    for sketch in _sample(list(by_category.values()), limit, seed):
        name, owner = _slug(sketch.id), sketch.name if kind == "parts" else None
        targets = tuple(_target(name, part, owner, partial(part_mask, sketch, part)) for part in sketch.parts)
        if owner:  # spelt as in the order study
            targets = tuple(replace(target, category=sketch.category) for target in targets)
        may_hold = frozenset((*known[sketch.category], owner) if owner else sketch.parts)
        image, labels = drawn_sketch(sketch), _digest(sketch.labels)
        pictures.append(LabelledPicture(name, image, (SIZE, SIZE), kind, targets, owner, may_hold, labels))
    return pictures


def _distinct_objects(image: CocoImage) -> list[Instance]:
    """Those that "the {name}" picks out, and that are large enough to see."""
    counts, least = Counter(each.name for each in image.instances), _LEAST_AREA * image.size[0] * image.size[1]
    return [each for each in image.instances if counts[each.name] == 1 and not each.is_crowd and each.area > least]


def _of_photo(image: CocoImage) -> LabelledPicture:
    objects, name = _distinct_objects(image), _slug(image.path.stem)
    targets = tuple(_target(name, each.name, None, partial(_outlined, each)) for each in objects)
    labels = _digest([each.segmentation or each.box for each in objects])
    may_hold = frozenset(each.name for each in image.instances)
    return LabelledPicture(name, image.path, image.size, "photos", targets, None, may_hold, labels)


def _outlined(instance: Instance, style: MaskStyle) -> Bool[np.ndarray, "height width"]:
    return instance.mask()  # a photo's object has no strokes


def _target(picture: str, name: str, owner: str | None, mask: Callable[[MaskStyle], np.ndarray] | None) -> Target:
    phrase = f"the {name} of the {owner}" if owner else f"the {name}"
    return Target(f"{picture}/{_slug(name)}", name, phrase, owner or name, mask)


def _sample(groups: Sequence[Sequence[Any]], limit: int | None, seed: int) -> list[Any]:
    """One from each group in turn, so that a larger limit keeps what a smaller one had; in the data's order."""
    random = np.random.default_rng(seed)
    shuffled = [[(group, index) for index in random.permutation(len(own))] for group, own in enumerate(groups)]
    taken = [place for turn in zip_longest(*shuffled) for place in turn if place is not None][:limit]
    return [groups[group][index] for group, index in sorted(taken)]


def _words(names: Iterable[str]) -> set[str]:
    return {word.removesuffix("s") for name in names for word in re.findall(r"\w+", name.casefold())} - _SMALL_WORDS


def _slug(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text)


def _digest(value: object) -> str:
    return digest(repr(value))[:12]


def rungs(pictures: Sequence[LabelledPicture], ladder: Ladder) -> dict[str, list[LabelledPicture]]:
    """The pictures themselves, then those of each rung's folder. `greyscale` needs no folder."""
    found = {ORIGINAL: list(pictures)}
    for name, folder in ladder.items():
        if name == ORIGINAL or not name.strip():
            raise InputError(f"A rung cannot be called {name!r}: the data's own pictures are {ORIGINAL!r}. Rename it.")
        if folder is not None:
            files = _by_stem(as_path(folder))
            found[name] = [replace(each, image=_aligned(each, files, folder)) for each in pictures]
        elif name.casefold() in _GREYSCALE:
            found[name] = [replace(each, image=Drawn(f"{each.id}@grey", partial(_grey, each))) for each in pictures]
        else:
            raise InputError(f"Only the rung greyscale can be made here. Give the other's folder: {name}=DIR.")
    return found


def _by_stem(folder: Path) -> dict[str, list[Path]]:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give one with a picture for each of the data's.")
    files: dict[str, list[Path]] = {}
    for file in sorted(folder.iterdir()):
        if Image.registered_extensions().get(file.suffix.lower()) in Image.OPEN:
            files.setdefault(file.stem.casefold(), []).append(file)
    return files


def _aligned(picture: LabelledPicture, files: Mapping[str, list[Path]], folder: object) -> Drawn:
    own = files.get(picture.id.casefold(), [])
    if isinstance(picture.image, Path):
        own = files.get(picture.image.stem.casefold(), own)
    if len(own) != 1:
        raise InputError(f"{folder} has {len(own)} pictures called {picture.id}. Give one, such as {picture.id}.png.")
    image, (width, height) = load_image(own[0]), picture.size
    if abs(image.width / image.height * height / width - 1) > _ASPECT_TOLERANCE:
        raise InputError(
            f"{own[0]} is {image.width}x{image.height} and the original is {width}x{height}, so the masks would not "
            "align. Give it the original's proportions."
        )
    return Drawn(f"{picture.id}@{image_digest(image)}", partial(_resized, own[0], picture.size))


def _resized(file: Path, size: tuple[int, int]) -> Image.Image:
    return load_image(file).resize(size, Image.Resampling.LANCZOS)


def _grey(picture: LabelledPicture) -> Image.Image:
    return picture.open().convert("L").convert("RGB")
