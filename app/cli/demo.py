"""`polyvote demo`: the whole product on data that needs no download."""

import dataclasses
import shlex
import sys

from polyvote.app.api.training import require_training
from polyvote.app.cli.output import report_new_version
from polyvote.app.cli.serve import serve
from polyvote.app.progress import ProgressDisplay
from polyvote.app.settings import ClusterSettings, Home, Limits, Monitoring, ServerSettings
from polyvote.common.options import EngineOptions

_NAME = "demo-digits"
_CHANGES = {
    "architecture": "resnet18.a1_in1k",  # small enough for two cores
    "members": 3,
    "size": 32,
    "epochs": 4,
    "flips": False,  # a mirrored digit is not that digit
    "batch_size": 30,
    "learning_rate": 0.001,
    "head_rate_factor": 1,
    "frozen_stride": 0,
}


def demo(settings: ServerSettings, options: EngineOptions, home: Home) -> None:
    """Train a small ensemble on handwritten digits, unless that is done already, and serve it."""
    require_training()
    from polyvote.app.credentials import credentials_for
    from polyvote.training import pipeline
    from polyvote.training.datasets.digits import write_digits
    from polyvote.training.recipes import find_recipe
    from polyvote.training.scheduling.executor import Resources

    registry = home.registry()
    data = registry.home / _NAME
    example = write_digits(data)
    if _NAME not in registry.names() or "live" not in registry.describe(_NAME).aliases:
        recipe = find_recipe("resnet50", **_CHANGES)
        resources = Resources(options.device, cores=options.cores)
        job = pipeline.Job(data, _NAME, recipe, resources=resources, int8=False)
        with ProgressDisplay() as progress:
            report_new_version(registry, pipeline.train(job, registry, progress), as_json=False)

    command = ["curl", "-F", f"files=@{example}", f"http://{settings.host}:{settings.port}/predict"]
    if credentials_for(settings, registry.home).api_key:
        command += ["-H", "Authorization: Bearer API_KEY"]
    print(f"\nIn another terminal, classify a {example.parent.name}:\n\n{shlex.join(command)}\n")
    sys.stdout.flush()
    serve(
        dataclasses.replace(settings, ensemble=_NAME),
        options,
        Limits(),
        Monitoring(),
        home,
        ClusterSettings(),
    )
