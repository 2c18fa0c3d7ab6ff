"""`polyvote audit`."""

from polyvote.app.api.audit import AuditOptions, run_audit
from polyvote.app.cli.flags import Data, Json
from polyvote.app.cli.output import print_json
from polyvote.app.progress import printable


def audit(data: Data, options: AuditOptions, as_json: Json = False) -> None:
    """Find masks, near-duplicates, wrong labels, outliers and shortcuts, without training."""
    found = run_audit(data, options)
    if as_json:
        print_json(found)
    else:
        print(*map(printable, str(found).split("\n")), sep="\n")
