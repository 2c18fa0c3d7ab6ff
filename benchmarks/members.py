"""An ensemble to time. Its accuracy does not matter, so it is trained only for a moment."""

import shutil
import subprocess
import sys

POLYVOTE = (sys.executable, "-m", "app")
NAME = "bench"
SIZE = 224


def make_ensemble(photos, folder, recipe):
    """Register it in `folder/home` and export it to `folder/export`, unless that is done."""
    home, export = folder / "home", folder / "export"
    if not export.exists():
        for label in sorted(path for path in photos.iterdir() if path.is_dir()):
            (folder / "few" / label.name).mkdir(parents=True, exist_ok=True)
            for photo in sorted(label.iterdir())[:6]:
                shutil.copy(photo, folder / "few" / label.name)
        settings = f"--name {NAME} --recipe {recipe} --members 6 --epochs 1 --size {SIZE}".split()
        for command in (["train", folder / "few", *settings], ["export", NAME, "-o", export]):
            subprocess.run([*POLYVOTE, *command, "--home", home], check=True, stdout=sys.stderr)
    return home, export
