"""Makes a version out of finished networks."""

import numpy as np

from polyvote.fitting import fit_version
from polyvote.manifest import Bundle, Manifest, TrainingRecord
from polyvote.probes import MAX_PROBES, save_probes
from training.material import Material
from training.workspace import Finished, Workspace


def assemble(
    name: str,
    finished: dict[str, Finished],
    rule: str,
    record: TrainingRecord,
    material: Material,
    space: Workspace,
) -> Bundle:
    members = {key: each.facts.member for key, each in finished.items() if each.facts.member}
    bare = Manifest(
        name=name, labels=material.dataset.labels, members=tuple(members.values()), training=record
    )
    manifest = fit_version(bare, material.by_part(f.held_out for f in finished.values()), rule)
    files = {digest: space.folder / digest for digest in manifest.digests}
    files |= {member.sha256: space.model_path(key) for key, member in members.items()}
    set_aside = np.concatenate([material.parts["tuning"], material.parts["check"]])
    save_probes(material.dataset.pixels(set_aside[:MAX_PROBES]), space.folder / "probes")
    return Bundle(manifest, files, space.folder / "probes")
