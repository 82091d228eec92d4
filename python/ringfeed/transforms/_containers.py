"""The steps that hold other steps."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

from .. import _native
from ._arguments import _float, _floats
from ._base import _Recipe, _Transform, from_pillow, is_native, to_pillow

_Step = Callable[[Any], Any]


class ImagesOnly:
    """Marks a step of your own that leaves the pixels where they are, so masks and boxes can pass it by.

    Args:
        step: A function from an image to an image.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[0, 255]]], dtype=torch.uint8)
        >>> ringfeed.transforms.ImagesOnly(lambda image: 255 - image)(image).tolist()
        [[[255, 0]]]
    """

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self.step = step

    def __call__(self, image: Any) -> Any:
        return self.step(image)

    def __repr__(self) -> str:
        return f"ImagesOnly({self.step!r})"


class Compose:
    """Runs steps in turn. A data set takes a plain list as well.

    Args:
        transforms: The steps, which are ringfeed's or any other callables.

    Example:
        >>> import torch
        >>> from ringfeed.transforms import CenterCrop, Compose, Resize
        >>> Compose([Resize(20), CenterCrop(16)])(torch.zeros(3, 30, 40, dtype=torch.uint8)).shape
        torch.Size([3, 16, 16])
    """

    def __init__(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, image: Any) -> Any:
        for transform in self.transforms:
            image = transform(image)
        return image

    def __repr__(self) -> str:
        return f"Compose({self.transforms})"


def _flattened(step: Any) -> Iterator[Any]:
    if type(step) is Compose:
        step = step.transforms
    if isinstance(step, list | tuple):
        for inner in step:
            yield from _flattened(inner)
    elif callable(step) and not isinstance(step, type):
        yield step
    else:
        raise TypeError(f"a transform should be a callable object or a list of them, not {step!r}")


class _Container(_Transform):
    """A step that chooses among its branches. Rust chooses if a recipe can hold them all, and else Python."""

    _is_random = True
    _kind: str
    """Rust's name for it."""
    _options: dict[str, Any]

    def __init__(self, transforms: Iterable[_Step]) -> None:
        if not isinstance(transforms, Iterable):
            raise TypeError(f"{type(self).__name__} takes a list of steps, not {transforms!r}")
        self._given = tuple(transforms)
        self._branches = [list(_flattened(step)) for step in self._given]
        steps = self._held()
        self._is_own = all(map(is_native, steps))
        self._moves_pixels = self._is_own and any(step._moves_pixels for step in steps)
        self._erases = self._is_own and any(step._erases for step in steps)
        self._may_follow_erasing = self._is_own and all(step._may_follow_erasing for step in steps)

    @property
    def transforms(self) -> tuple[_Step, ...]:
        """The steps that it was given."""
        return self._given

    def _held(self) -> list[Any]:
        return [step for branch in self._branches for step in branch]

    def _choose(self, generator: random.Random) -> list[list[Any]]:
        """Draws the branches that run, in their order."""
        raise NotImplementedError

    def _chosen(self, seed: int) -> list[Any]:
        return [step for branch in self._choose(random.Random(seed)) for step in branch]

    @property
    def _step(self) -> dict[str, Any]:  # type: ignore[override]
        branches = [{"Compose": {"steps": [step._step for step in branch]}} for branch in self._branches]
        return {self._kind: {**self._options, "steps": branches}}

    def _add_to(self, recipe: _Recipe) -> bool:
        trial = copy.copy(recipe)
        trial.steps = [*recipe.steps, self._step]
        return _native.recipe_problem(trial.text()) is None and super()._add_to(recipe)

    def _commutes_with(self, mean: Any, std: Any) -> bool:
        return all(step._commutes_with(mean, std) for step in self._held())

    def _check_floats(self) -> None:
        for step in self._held():
            step._check_floats()

    def _first_input(self, image: Any) -> Any:
        """ringfeed's steps give a tensor, so a container of them does too, whichever of them run."""
        return from_pillow(self._pixels_of(image)) if self._is_own and hasattr(image, "getbands") else image

    def _next_input(self, step: Any, image: Any, result: Any) -> Any:
        """A Pillow image stays one after a step of ringfeed's, since the foreign steps expect one."""
        return to_pillow(result) if is_native(step) and hasattr(image, "getbands") else result

    def _pixels_of(self, picture: Any) -> Any:
        return picture if picture.mode == "L" else picture.convert("RGB")

    def _run(self, image: Any, seed: int) -> Any:
        image = self._first_input(image)
        for step in self._chosen(seed):
            image = self._next_input(step, image, step(image))
        return image

    def __repr__(self) -> str:
        options = "".join(f", p={value}" for value in self._options.values())
        return f"{type(self).__name__}({list(self._given)}{options})"


def is_container(step: Any) -> TypeGuard[_Container]:
    """Whether all that `step` does is to run the steps that it chooses."""
    return isinstance(step, _Container) and type(step).__call__ is _Transform.__call__


class RandomApply(_Container):
    """Runs all of its steps in turn, or none of them.

    Args:
        transforms: The steps. If one is not ringfeed's, they run in Python.
        p: The probability that they run.

    Example:
        >>> import torch
        >>> from ringfeed.transforms import CenterCrop, RandomApply
        >>> RandomApply([CenterCrop(16)], p=0)(torch.zeros(3, 30, 40, dtype=torch.uint8)).shape
        torch.Size([3, 30, 40])
    """

    _kind = "Apply"

    def __init__(self, transforms: Iterable[_Step], p: float = 0.5) -> None:
        super().__init__(transforms)
        self._options = {"probability": _float(p, "p")}
        if not 0 <= self._options["probability"] <= 1:
            raise ValueError(f"p should be a probability from 0 to 1, not {p!r}")

    def _choose(self, generator: random.Random) -> list[list[Any]]:
        return self._branches if generator.random() < self._options["probability"] else []


class RandomChoice(_Container):
    """Runs one of its steps.

    Args:
        transforms: The steps. If one is not ringfeed's, they run in Python.
        p: A weight for each step. By default they are equally likely.

    Example:
        >>> import torch
        >>> from ringfeed.transforms import CenterCrop, RandomChoice, Resize
        >>> choice = RandomChoice([CenterCrop(16), Resize((16, 16))], p=[3, 1])
        >>> choice(torch.zeros(3, 30, 40, dtype=torch.uint8)).shape
        torch.Size([3, 16, 16])
    """

    _kind = "Choice"

    def __init__(self, transforms: Iterable[_Step], p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        if not (count := len(self._branches)):
            raise ValueError("RandomChoice needs a step to choose")
        weights = [1.0] * count if p is None else _floats(p, "p", count)
        if min(weights) < 0 or max(weights) == 0:
            raise ValueError(f"p should have a weight from 0 for each step, and one above 0, not {p!r}")
        self._options = {"weights": weights}

    def _choose(self, generator: random.Random) -> list[list[Any]]:
        return generator.choices(self._branches, self._options["weights"])


class RandomOrder(_Container):
    """Runs all of its steps, in a random order.

    Args:
        transforms: The steps. If one is not ringfeed's, they run in Python.

    Example:
        >>> import torch
        >>> from ringfeed.transforms import RandomInvert, RandomOrder, RandomVerticalFlip
        >>> image = torch.tensor([[[0], [5]]], dtype=torch.uint8)
        >>> RandomOrder([RandomInvert(p=1), RandomVerticalFlip(p=1)])(image).tolist()
        [[[250], [255]]]
    """

    _kind = "Order"

    def __init__(self, transforms: Iterable[_Step]) -> None:
        super().__init__(transforms)
        self._options = {}

    def _choose(self, generator: random.Random) -> list[list[Any]]:
        return generator.sample(self._branches, len(self._branches))
