"""What a member and a version are, as stored in the registry and in an export."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, AliasChoices, Field, JsonValue, model_validator

from polyvote.common.arrays import Probabilities
from polyvote.common.concurrency import map_ahead
from polyvote.common.errors import DamagedFileError, InvalidInputError
from polyvote.common.files import hash_bytes, hash_file
from polyvote.common.options import MAX_MEMBERS, Mode
from polyvote.common.records import Digest, Name, Record, distinct_names, validating
from polyvote.ensembling.calibration import Calibration
from polyvote.ensembling.early_exit import EarlyExit
from polyvote.ensembling.fusion import Fused, Fusion, calibrated_as
from polyvote.ensembling.metrics import Baseline, MeasuredOn, Metrics
from polyvote.ensembling.operating_point import OperatingPoint
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.appearance import Appearance
from polyvote.models.variants import Variant

FORMAT_VERSION = 1
_ONE_RULE = "in this version, adaptive mode works with the fusion rule `{}` only"


def _clean_labels(labels: tuple[str, ...]) -> tuple[str, ...]:
    cleaned = tuple(unicodedata.normalize("NFC", label).strip() for label in labels)
    if len(cleaned) < 2 or not all(cleaned) or len(set(cleaned)) < len(cleaned):
        raise ValueError("there must be at least two labels, all different and none empty")
    return cleaned


Labels = Annotated[tuple[str, ...], AfterValidator(_clean_labels)]


class Member(Record):
    """One trained network."""

    name: Name
    sha256: Digest
    """Of its ONNX file."""
    labels: Labels
    """In the order of its outputs."""
    preprocessing: Preprocessing
    output: Literal["logits", "probabilities"] = "logits"
    learned_from: Digest | None = None
    """Of a text file that lists, a line each, the hashes of the images that it learned from."""
    out_of_fold: Digest | None = None
    """Of a text file with its cross-validated answers on some of the images that it learned."""
    architecture: str | None = None
    seed: int | None = None
    details: dict[str, JsonValue] | None = None
    """How it was made: its epochs, the activations that it drew, its parent."""

    @property
    def id(self) -> str:
        """The same for the same network read the same way, whatever it is called."""
        return hash_bytes(self.model_dump_json(exclude={"name"}, exclude_none=True).encode())[:16]

    @property
    def is_student(self) -> bool:
        return "teachers" in (self.details or {})

    @property
    def is_frozen(self) -> bool:
        """Whether all but its head is as it was pretrained."""
        details = self.details or {}
        return details.get("steps") == 0 and "parent" not in details

    @property
    def digests(self) -> set[str]:
        return set(filter(None, (self.sha256, self.learned_from, self.out_of_fold)))


class TrainingRecord(Record):
    """What it takes to train a version again."""

    recipe: str
    seed: int
    settings: dict[str, JsonValue]
    data_fingerprint: str
    images: dict[str, int]
    """How many each split had."""
    device: str
    precision: str
    seconds: float
    grouped: bool | None = None
    """Whether most images had a group. Versions from before release 0.5.0 do not say."""
    skipped_labels: tuple[str, ...] = ()
    """The data set's classes that were left out, as too small to learn."""
    skipped_files: int = 0
    """How many of its files could not be read."""
    feedback_labels: tuple[str, ...] = ()
    """The classes that came from feedback alone."""


class StoredDetector(Record):
    """What tells a version's unfamiliar images."""

    member: Name
    """The one whose features it reads."""
    sha256: Digest
    rejects_blanks: bool = False
    """Whether an image of one colour is unfamiliar, since none was among the usual ones."""


class Manifest(Record):
    """One immutable version of an ensemble."""

    format_version: int = FORMAT_VERSION
    name: Name
    version: int = 0
    """Given by the registry."""
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    labels: Labels
    members: tuple[Member, ...] = Field(min_length=1, max_length=MAX_MEMBERS)
    fusion: Fusion = Fusion()
    mode: Mode = "full"
    """For callers who name none."""
    early_exit: EarlyExit | None = Field(
        None, validation_alias=AliasChoices("early_exit", "stopping")
    )
    calibration: Calibration | None = None
    other_calibrations: tuple[Calibration, ...] = ()
    """For the rules and the mode that a caller may choose instead of the version's own."""
    operating_point: OperatingPoint | None = None
    detector: StoredDetector | None = None
    appearance: Appearance | None = None
    metrics: dict[MeasuredOn, Metrics] = Field(default_factory=dict)
    baseline: Baseline | None = None
    training: TrainingRecord | None = None
    fitted_from: Digest | None = None
    """Of a text file that lists the hashes of the tuning and check images, a line each."""
    groups: Digest | None = None
    """Of a file that has the groups and perceptual hashes of the images used. It is private."""

    @classmethod
    def of(cls, name: str, members: Sequence[Member], rule: str = "mean") -> Self:
        """A new combination of members. Nothing has been fitted or measured for it."""
        if not members:
            raise InvalidInputError("an ensemble needs at least one member")
        names = distinct_names(member.name for member in members)
        named = (m.model_copy(update={"name": n}) for m, n in zip(members, names, strict=True))
        with validating("cannot make this ensemble"):
            fusion = Fusion(rule=rule)
            return cls(name=name, labels=members[0].labels, members=tuple(named), fusion=fusion)

    @model_validator(mode="before")
    @classmethod
    def _refuse_newer_format(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError("it was written by a newer release; upgrade Polyvote to read it")
        return data

    @model_validator(mode="after")
    def _check_members(self) -> Self:
        for member in self.members:
            if odd := sorted(set(member.labels) ^ set(self.labels)):
                raise ValueError(
                    f"the labels of member {member.name} differ from the ensemble's: "
                    f"only one side has {', '.join(map(repr, odd[:10]))}"
                )
        if self.member_names != distinct_names(self.member_names):
            raise ValueError("two members have the same name")
        self.fusion.check_sizes(len(self.members), len(self.labels))
        if self.early_exit and not self.early_exit.suits(len(self.members)):
            raise ValueError("the early exit was fitted for another number of members")
        if self.detector and self.detector.member != self.members[self.first_voter].name:
            raise ValueError("the detector of unfamiliar images must read the first member to vote")
        if self.appearance and len(self.appearance.by_class) != len(self.labels):
            raise ValueError("the appearance was measured for another number of labels")
        if self.mode == "adaptive" and self.fusion.rule != self.adaptive_rule:
            raise ValueError(_ONE_RULE.format(self.adaptive_rule))
        if (point := self.operating_point) and (
            point.label not in self.labels or self.mode != "full"
        ):
            raise ValueError("an operating point needs one of the labels, and every member's vote")
        return self

    def choose_mode(self, mode: Mode | None, rule: str | None = None) -> Mode:
        """The mode asked for, checked, or else the version's own where the rule allows it."""
        if mode not in (None, *get_args(Mode)):
            raise InvalidInputError("the mode is `full` or `adaptive`")
        if self.operating_point and (mode == "adaptive" or rule not in (None, self.fusion.rule)):
            raise InvalidInputError(
                f"this version has an operating point for {self.operating_point.label!r}, which "
                f"holds only for the fusion rule `{self.fusion.rule}` in full mode"
            )
        if self.has_student and rule not in (None, self.fusion.rule):
            raise InvalidInputError("this version has a student, so its only rule is `weighted`")
        if self.fusion.choose(rule) == self.adaptive_rule:
            return mode or self.mode
        if mode == "adaptive":
            raise InvalidInputError(_ONE_RULE.format(self.adaptive_rule))
        return "full"

    def mask_skipped(
        self, members: Probabilities, mode: Mode | None = None, rule: str | None = None
    ) -> Probabilities:
        """All members' answers, [members, images, classes], with zeros where the mode skips one."""
        adaptive = self.choose_mode(mode, rule) == "adaptive"
        return self.early_exit_rule.replay(members) if adaptive else members

    def fuse(
        self,
        voted: Probabilities,
        rule: str | None = None,
        mode: Mode | None = None,
        *,
        calibrate: bool = True,
    ) -> Fused:
        """The answers for the members' probabilities, of shape [members, images, classes]."""
        rule, mode = self.fusion.choose(rule), self.choose_mode(mode, rule)
        fused = self.fusion.fuse(voted, rule)
        if point := self.operating_point:
            fused = point.apply(fused, self.labels.index(point.label))
        if calibrate and (fitted := self.calibration_for(rule, mode)):
            return Fused(fitted.apply(fused.probabilities), fused.winners)
        return fused

    def calibration_for(self, rule: str, mode: Mode) -> Calibration | None:
        wanted, fitted = (calibrated_as(rule), mode), (self.calibration, *self.other_calibrations)
        return next((each for each in fitted if each and (each.rule, each.mode) == wanted), None)

    @property
    def held_out_metrics(self) -> Metrics | None:
        """Those that stand best for images that are new to it."""
        return self.metrics.get("cross_validation") or self.metrics.get("check")

    @property
    def scope_note(self) -> str | None:
        """What the figures from training do and do not cover."""
        if not (self.training and self.metrics) or self.training.grouped is None:
            return None
        if self.training.grouped:
            return "These figures hold for new groups like yours, not for another camera or site."
        return (
            "These figures hold for more images like yours. If several share a patient or a scene "
            "but no group, new patients and scenes will do worse."
        )

    @property
    def operating_point_note(self) -> str | None:
        point, check = self.operating_point, self.metrics.get("check")
        return point.describe(check.classes.get(point.label) if check else None) if point else None

    @property
    def misses_sensitivity(self) -> bool:
        """Whether the check split shows its operating point to fall short."""
        point, check = self.operating_point, self.metrics.get("check")
        return bool(point and check and point.is_refuted_by(check.classes.get(point.label)))

    @property
    def unrecorded_members(self) -> int:
        """How many do not say what they learned from."""
        return sum(
            member.learned_from is None or "unrecorded_teachers" in (member.details or {})
            for member in self.members
        )

    @property
    def fitted(self) -> bool:
        """Whether it has all that is fitted on the tuning split, for every rule and mode."""
        return bool(self.early_exit and self.other_calibrations)

    @property
    def adaptive_rule(self) -> str:
        """The one fusion rule that adaptive mode works with."""
        return self.early_exit.rule if self.early_exit else "mean"

    @property
    def early_exit_rule(self) -> EarlyExit:
        return self.early_exit or EarlyExit.certain(tuple(range(len(self.members))))

    @property
    def has_student(self) -> bool:
        """Whether its first member answers easy images alone, and otherwise has no say."""
        return (
            len(self.members) > 1 and self.members[0].is_student and self.fusion.rule == "weighted"
        )

    def without_student(self) -> Self:
        """For full mode only, in which a student has no say."""
        if not (self.has_student and self.fusion.weights):
            return self
        fusion = Fusion(rule="weighted", weights=self.fusion.weights[1:])
        changes = {"members": self.members[1:], "fusion": fusion, "early_exit": None}
        return self.model_copy(update=changes | {"detector": None})

    @property
    def first_voter(self) -> int:
        """The position of the one member that votes on every image in either mode."""
        return self.early_exit_rule.order[0]

    @property
    def preprocessings(self) -> tuple[Preprocessing, ...]:
        """The first serves for previews and for recognising copies, so a student's comes last."""
        in_order = sorted(self.members, key=lambda member: member.is_student)
        return tuple(dict.fromkeys(member.preprocessing for member in in_order))

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def member_names(self) -> list[str]:
        return [member.name for member in self.members]

    @property
    def digests(self) -> set[str]:
        """Of all its files but the private ones."""
        own = set(filter(None, (self.fitted_from, self.detector.sha256 if self.detector else None)))
        return own.union(*(member.digests for member in self.members))

    @property
    def guesses(self) -> bool:
        """Whether it was found no better than guessing."""
        return bool(self.baseline and not self.baseline.beaten)

    @property
    def failed_checks(self) -> bool:
        """Only a person may make such a one live."""
        return self.guesses or self.misses_sensitivity


@dataclass(frozen=True)
class Bundle:
    """A manifest together with the files that it names, wherever those lie."""

    manifest: Manifest
    files: Mapping[str, Path]
    """By hash."""
    probes: Path | None = None
    """Held-out images for checking engines. Private: an export has them only on request."""
    variants: Mapping[str, Variant] = field(default_factory=dict)
    """By precision. Their files, and their own private probes, are among `files`."""

    def runs_as(self, member: Member, precision: str) -> str:
        """The hash of the file that stands for a member in that precision."""
        replaced = self.variants[precision].files if precision in self.variants else {}
        return replaced.get(member.sha256, member.sha256)

    def with_detector(self, content: bytes, folder: Path, *, rejects_blanks: bool) -> Bundle:
        """Its file is written in `folder`."""
        (path := folder / (digest := hash_bytes(content))).write_bytes(content)
        stored = StoredDetector(
            member=self.manifest.members[self.manifest.first_voter].name,
            sha256=digest,
            rejects_blanks=rejects_blanks,
        )
        manifest = self.manifest.model_copy(update={"detector": stored})
        return replace(self, manifest=manifest, files={**self.files, digest: path})

    def verify(self) -> None:
        """Raise `DamagedFileError`, naming every file that is not what the manifest says."""
        members = reversed(self.manifest.members)
        owners = {digest: f"member {m.name}" for m in members for digest in m.digests}
        if detector := self.manifest.detector:
            owners[detector.sha256] = "the detector of unfamiliar images"
        self._verify(owners, "Import a good copy, or train again.")

    def verify_provenance(self) -> None:
        """Serving never reads these lists. The group names may be on another machine."""
        groups = self.manifest.groups if self.groups else None
        digests = filter(None, (self.manifest.fitted_from, groups))
        self._verify(dict.fromkeys(digests, "its lists of images"), "Import a good copy.")

    @property
    def groups(self) -> Path | None:
        """The file of group names, if it is on this machine. It is as private as the probes."""
        path = self.files.get(self.manifest.groups or "")
        return path if path and path.is_file() else None

    def verify_variant(self, precision: str, *, probes: bool = True) -> None:
        if variant := self.variants.get(precision):
            digests = variant.digests if probes else variant.files.values()
            owners = dict.fromkeys(digests, f"the {precision} variant")
            self._verify(owners, "Build it again with `polyvote optimize`.")

    @property
    def has_all_probes(self) -> bool:
        """In a shared registry they stay on the machine that made them, unless the user asks."""
        paths = [self.files[each.probes] for each in self.variants.values() if each.probes]
        return all(path.is_file() for path in (self.probes, *paths) if path)

    def _verify(self, owners: dict[str, str], advice: str) -> None:
        def problem(digest: str) -> str | None:
            path = self.files[digest]
            if path.is_file() and hash_file(path) == digest:
                return None
            state = "is damaged: its hash has changed" if path.exists() else "is missing"
            return f"the file {path.name} of {owners[digest]} {state}"

        if problems := [found for found in map_ahead(problem, owners) if found]:
            raise DamagedFileError(f"{self.manifest.reference}: {'; '.join(problems)}. {advice}")
