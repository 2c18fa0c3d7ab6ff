"""Makes a version out of finished networks."""

from collections.abc import Iterable

import numpy as np

from polyvote.common.arrays import Pixels
from polyvote.models.fitting import fit_version
from polyvote.models.gate import choose_probes, save_probes
from polyvote.models.manifest import Bundle, Manifest, TrainingRecord
from polyvote.models.provenance import Provenance
from polyvote.training.datasets.splits import SET_ASIDE, Part
from polyvote.training.material import Material
from polyvote.training.workspace import Finished, Workspace


def assemble(
    name: str,
    finished: dict[str, Finished],
    rule: str,
    record: TrainingRecord,
    material: Material,
    space: Workspace,
) -> Bundle:
    members = {key: each.facts.member for key, each in finished.items() if each.facts.member}
    dataset, parts = material.dataset, material.by_part(f.held_out for f in finished.values())
    record = record.model_copy(update={"skipped_labels": dataset.skipped_labels})
    bare = Manifest(
        name=name, labels=dataset.labels, members=tuple(members.values()), training=record
    )
    manifest = fit_version(bare, parts, rule)
    files = {digest: space.folder / digest for digest in manifest.digests}
    files |= {member.sha256: space.model_path(key) for key, member in members.items()}
    set_aside = np.concatenate([material.parts[part] for part in SET_ASIDE])
    save_probes(probes(finished.values(), material, *SET_ASIDE), space.folder / "probes")
    used = Provenance(dataset.used(material.parts["train"]), dataset.used(set_aside))
    return used.record(Bundle(manifest, files, space.folder / "probes"), space.folder)


def probes(finished: Iterable[Finished], material: Material, *parts: Part) -> Pixels:
    answers = material.by_part(each.held_out for each in finished if each.facts.member)
    chosen = choose_probes(np.concatenate([answers[part].members for part in parts], axis=1))
    return material.dataset.pixels(np.concatenate([material.parts[part] for part in parts])[chosen])
