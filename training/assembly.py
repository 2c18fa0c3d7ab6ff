"""Makes a version out of finished networks."""

import numpy as np

from polyvote.fusion import fit_fusion
from polyvote.manifest import Bundle, Manifest, TrainingRecord
from polyvote.metrics import measure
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
    """Fit the fusion on the tuning split, and measure on the others."""
    members = {key: each.facts.member for key, each in finished.items() if each.facts.member}
    names = [member.name for member in members.values()]
    parts = material.by_part(each.held_out for each in finished.values())
    fusion = fit_fusion(*parts["tuning"], rule)
    manifest = Manifest(
        name=name,
        labels=material.dataset.labels,
        members=tuple(members.values()),
        fusion=fusion,
        metrics={
            part: measure(fusion.fuse(parts[part][0]), *parts[part], names)
            for part in ("check", "test")
            if len(material.parts[part])
        },
        training=record,
    )
    files = {digest: space.folder / digest for digest in manifest.digests}
    files |= {member.sha256: space.model_path(key) for key, member in members.items()}
    set_aside = np.concatenate([material.parts["tuning"], material.parts["check"]])
    save_probes(material.dataset.pixels(set_aside[:MAX_PROBES]), space.folder / "probes")
    return Bundle(manifest, files, space.folder / "probes")
