"""Recipes say how the members of an ensemble are trained. They are data: see `recipe_files/`.

A new setting is a field of `Settings`, which the data loader, the loop and the backbone all get.
"""

import itertools
import re
import tomllib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from polyvote.common.errors import InvalidInputError
from polyvote.common.options import MAX_INPUT_SIDE, MAX_MEMBERS
from polyvote.common.records import Record, validating
from polyvote.ensembling.fusion import RULES
from polyvote.training.activations import ACTIVATIONS
from polyvote.training.augmentations import AUGMENTATIONS, find_augmentation, growth
from polyvote.training.perturbations import PERTURBATIONS

BUILT_IN = {
    path.stem: path for path in sorted(Path(__file__).with_name("recipe_files").glob("*.toml"))
}
ORIGINAL_PEP = "pep"
_LAST_STRIDE = 32
_UNMIXED_MEMBERS = 6


def _one_of(choices: Collection[str]) -> AfterValidator:
    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(f"there is no {value!r}; choose from {', '.join(choices)}")
        return value

    return AfterValidator(check)


Size = Annotated[int, Field(ge=8, le=MAX_INPUT_SIDE)]


class Settings(Record):
    """How one network is trained. The defaults are Nanni et al. 2023's, but for `reshuffle`."""

    architecture: str = "resnet50"
    weights: str = "imagenet"
    size: Size = 224
    size_multiple: PositiveInt = 1
    """Some networks ignore the edge of an image whose side this does not divide."""
    epochs: PositiveInt = 20
    steps: PositiveInt | None = None
    """In place of `epochs`."""
    patience: PositiveInt | None = None
    batch_size: Annotated[int, Field(ge=2)] = 30
    reshuffle: bool = True
    optimiser: Literal["sgd", "adam"] = "sgd"
    schedule: Literal["constant", "one_cycle"] = "constant"
    learning_rate: PositiveFloat = 0.001
    head_rate_factor: PositiveFloat = 20
    centre_head: bool = False
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0
    head: Literal["linear", "ridge"] = "linear"
    """`ridge` replaces the last layer afterwards, by one fitted to features from every stage."""
    views: Annotated[float, Field(gt=0, le=100)] = 1
    """Passes over the images for a ridge head: the first as they are, the others augmented."""
    frozen_stride: NonNegativeInt = 0
    freezing_optional: bool = False
    """Whether a network with nothing to freeze trains whole. Otherwise it is refused."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 1e-4
    augmentation: Annotated[str, _one_of(AUGMENTATIONS)] = "none"
    flips: bool = True
    activations: tuple[Annotated[str, _one_of([*ACTIVATIONS, "all"])], ...] = ()
    max_input: PositiveFloat = 255
    perturbation: Annotated[str, _one_of([*PERTURBATIONS, ORIGINAL_PEP, "none"])] = "none"
    copies: Annotated[int, Field(ge=1, le=100)] = 5

    @property
    def is_frozen(self) -> bool:
        """Whether nothing is left to learn by gradient descent."""
        return self.head == "ridge" and self.frozen_stride >= _LAST_STRIDE

    @model_validator(mode="after")
    def _check_head(self) -> Self:
        if self.head == "ridge" and (self.activations or self.perturbation != "none"):
            raise ValueError("a ridge head cannot be combined with activations or a perturbation")
        return self


# Networks that agree in these settings are timed once, and checked once before training.
AFFECT_SPEED = {"architecture", "weights", "size", "batch_size", "activations", "frozen_stride"}
AFFECT_FREEZING = {
    "architecture",
    "weights",
    "activations",
    "frozen_stride",
    "perturbation",
    "head",
}


class Entry(NamedTuple):
    """One member of a mix, written `KIND`, `KIND:SIZE` or `KIND:SIZE:LENGTH`."""

    kind: str
    size: int | None = None
    length: float | None = None
    """Its views if it is frozen, and otherwise its steps."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := re.fullmatch(r"([\w.-]+)(?::(\d*)(?::(\d+\.?\d*))?)?", text.strip())):
            raise ValueError(f"{text[:40]!r} is not KIND, KIND:SIZE or KIND:SIZE:LENGTH")
        kind, size, length = found.groups()
        return cls(kind.lower(), int(size) if size else None, float(length) if length else None)

    def __str__(self) -> str:
        length = f"{self.length:f}".rstrip("0").rstrip(".") if self.length else ""
        return f"{self.kind}:{self.size or ''}:{length}".rstrip(":")


class Recipe(Settings):
    name: str
    members: Annotated[int, Field(ge=1, le=MAX_MEMBERS)] = 18
    """Networks trained from the starting weights. Perturbed copies come on top."""
    fusion: Annotated[str, _one_of(RULES)] = "mean"
    vary: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """Settings that differ between members, who take the values in turn."""
    usual_time_s: PositiveFloat | None = None
    """Members and epochs are cut to fit this, unless the user names either."""
    smallest_size: Size | None = None
    """How far images may shrink where time is short."""
    kinds: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """By name, the settings in which each kind of member differs from the recipe's own."""
    mix: tuple[str, ...] = ()
    """Its members, each as an `Entry`. Without any, all have the recipe's own settings."""
    smaller_mixes: tuple[Annotated[tuple[str, ...], Field(min_length=1)], ...] = ()
    """To choose from when time is short. The first member of the first is timed."""

    def settings_of(self, index: int) -> Settings:
        own = {setting: values[index % len(values)] for setting, values in self.vary.items()}
        shared = self.settings_for(self.entries(self.mix, index + 1)[index]) if self.mix else self
        found = Settings.model_validate(shared.model_dump(include=set(Settings.model_fields)) | own)
        multiples = max(1, round(found.size / found.size_multiple))
        return found.model_copy(update={"size": multiples * found.size_multiple})

    def settings_for(self, entry: Entry) -> Settings:
        if entry.kind not in self.kinds:
            kinds = f"choose from {', '.join(self.kinds)}" if self.kinds else "this recipe has none"
            raise ValueError(f"there is no kind of member {entry.kind!r}; {kinds}")
        values = self.model_dump(include=set(Settings.model_fields)) | self.kinds[entry.kind]
        length = "views" if Settings.model_validate(values).is_frozen else "steps"
        own = {"size": entry.size, length: entry.length}
        return Settings.model_validate(values | {k: v for k, v in own.items() if v is not None})

    def entries(self, mix: Iterable[str], members: int) -> list[Entry]:
        """Past the end of a mix its fine-tuned members repeat: frozen ones would all be alike."""
        listed = list(map(Entry.parse, mix))
        tuned = [entry for entry in listed if not self.settings_for(entry).is_frozen]
        return list(itertools.islice(itertools.chain(listed, itertools.cycle(tuned)), members))

    def with_mix(self, entries: Collection[Entry]) -> Self:
        return self.model_copy(update={"mix": tuple(map(str, entries)), "members": len(entries)})

    @model_validator(mode="after")
    def _check_members(self) -> Self:
        with validating(f"the recipe {self.name} cannot mix its members that way"):
            for mix in (self.kinds, self.mix, *self.smaller_mixes):
                self.entries(mix, 0)  # builds the settings of each
        own = (self.settings_for(Entry(kind)).perturbation for kind in self.kinds)
        if self.mix and {*own, *self.vary.get("perturbation", ())} - {"none"}:
            raise ValueError("the members of a mix cannot have perturbed copies")
        if self.mix and len(self.entries(self.mix, self.members)) < self.members:
            raise ValueError(f"the mix has fewer than {self.members} members, and none to repeat")
        for index in range(max(map(len, self.vary.values()), default=0)):
            with validating(f"the recipe {self.name} cannot vary its members that way"):
                self.settings_of(index % self.members if self.mix else index)
        return self


def find_recipe(name: str, **changes: object) -> Recipe:
    """A built-in recipe or a TOML file, with some settings changed. None is no change.

    Several `steps` are taken by the members in turn.
    """
    given = {setting: value for setting, value in changes.items() if value is not None}
    if isinstance(steps := given.get("steps"), list | tuple):
        given["vary"] = {"steps": list(steps)}
        del given["steps"]
    with validating(f"cannot train the recipe {name} with these settings"):
        recipe = _changed(_read(name), given)
        if isinstance(mix := recipe.get("mix"), list | tuple) and mix:
            # Unlike members need weights, or a weak one would count as much as the best.
            recipe = {"members": len(mix), "fusion": "weighted"} | recipe
        return Recipe.model_validate(recipe)


def _read(name: str, *, as_base: bool = False) -> dict[str, Any]:
    path = BUILT_IN.get(name.lower()) or Path(name)
    if name.lower() not in BUILT_IN and (as_base or not path.is_file()):
        files = "" if as_base else ", or give a TOML file"
        raise InvalidInputError(
            f"there is no recipe {name!r}; choose from {', '.join(BUILT_IN)}{files}"
        )
    try:
        own = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InvalidInputError(f"cannot read {path} as TOML in UTF-8: {error}") from error
    base = _read(str(own.pop("extends")), as_base=True) if "extends" in own else {}
    return _changed(base, {"name": path.stem} | own)


def _changed(recipe: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A setting that is given one value no longer varies, and given counts are not cut to fit."""
    if not isinstance(more := changes.get("vary", {}), dict):
        raise InvalidInputError("in a recipe, vary is a table of lists")
    named = changes.keys() | more.keys()
    if recipe.get("mix") or "mix" in changes:
        recipe = _changed_mix(recipe, changes, named)
    dropped = {"smallest_size"} if "size" in changes else set()
    if changes.keys() & {"members", "epochs", "mix"} or "steps" in named:
        dropped.add("usual_time_s")
    dropped |= {"steps"} if "epochs" in named else set()
    dropped |= {"freezing_optional"} if "frozen_stride" in named else set()
    replaced = changes.keys() | dropped
    vary = {key: values for key, values in recipe.get("vary", {}).items() if key not in replaced}
    kept = {key: value for key, value in recipe.items() if key not in dropped}
    kinds = changes.get("kinds", {})
    kinds = recipe.get("kinds", {}) | kinds if isinstance(kinds, dict) else kinds
    return kept | changes | {"vary": vary | more, "kinds": kinds}


def _changed_mix(
    recipe: dict[str, Any], changes: dict[str, Any], named: set[str]
) -> dict[str, Any]:
    """What is `named` holds for every member, whatever its kind says."""
    # With one of these, the user has a network of their own in mind.
    if named & AFFECT_FREEZING and "mix" not in changes:
        return (
            {"members": _UNMIXED_MEMBERS} | recipe | {"mix": (), "smaller_mixes": (), "kinds": {}}
        )
    mixes = [*recipe.get("smaller_mixes", ()), recipe.get("mix", ())]
    if "size" in named:
        mixes = [[str(Entry.parse(each)._replace(size=None)) for each in mix] for mix in mixes]
    kinds = {
        kind: {setting: value for setting, value in own.items() if setting not in named}
        for kind, own in recipe.get("kinds", {}).items()
    }
    recipe = recipe | {"kinds": kinds, "smaller_mixes": mixes[:-1], "mix": mixes[-1]}
    if "mix" in changes:
        recipe.pop("members", None)
        recipe["smaller_mixes"] = ()
    return recipe


@dataclass(frozen=True)
class NetworkSpec:
    """One network that a recipe asks for."""

    name: str
    settings: Settings
    seed: int
    parent: NetworkSpec | None = None
    """The network of which this is a perturbed copy."""
    votes: bool = True

    @property
    def family(self) -> NetworkSpec:
        """The member that it is, or is a copy of."""
        return self.parent or self

    @property
    def is_frozen(self) -> bool:
        return self.settings.is_frozen

    @property
    def views(self) -> float:
        """An augmentation that mixes images with one another would leak between the folds."""
        settings = self.settings
        fresh = find_augmentation(settings.augmentation, settings.flips).fresh
        return settings.views if fresh else min(1, settings.views)

    @property
    def epochs(self) -> int:
        if self.is_frozen:
            return 0
        if self.parent:
            return int(self.settings.perturbation != ORIGINAL_PEP)
        return self.settings.epochs

    @property
    def steps(self) -> int | None:
        """In place of its epochs."""
        return None if self.parent or self.is_frozen else self.settings.steps

    def images_shown(self, train_images: int) -> int:
        """In all its training."""
        if self.steps:
            return self.steps * min(self.settings.batch_size, train_images)
        return self.passes * train_images

    @property
    def passes(self) -> int:
        """How many images it is shown for each one in the training split."""
        return self.epochs * growth(self.settings.augmentation, self.settings.flips)


def plan_networks(recipe: Recipe, seed: int) -> list[NetworkSpec]:
    """Each member, followed by its copies."""
    networks = []
    for index in range(recipe.members):
        settings, name = recipe.settings_of(index), f"m{index + 1}"
        # A parent knows nothing of its copies, so recipes that differ only in them share it.
        plain = Settings(**settings.model_dump(exclude={"perturbation", "copies"}))
        # The original PEP averages the copies alone.
        parent = NetworkSpec(
            name, plain, _seed(seed, index, 0), votes=settings.perturbation != ORIGINAL_PEP
        )
        networks.append(parent)
        if settings.perturbation != "none":
            networks += [
                NetworkSpec(
                    f"{name}-{settings.perturbation}{n}", settings, _seed(seed, index, n), parent
                )
                for n in range(1, settings.copies + 1)
            ]
    if len(networks) > MAX_MEMBERS:
        raise InvalidInputError(
            f"that makes {len(networks):,} networks; the limit is {MAX_MEMBERS:,}"
        )
    return networks


def _seed(*path: int) -> int:
    return int(np.random.SeedSequence(path).generate_state(1)[0])
