"""Carries progress from Ray's workers to the driver. Alone here, so that it loads no PyTorch."""


class ProgressActor:
    def __init__(self) -> None:
        self._reports: list[tuple[str, float | None]] = []

    def report(self, key: str, done: float | None) -> None:
        """The fraction of a network's training that is done, or None as a worker starts on it."""
        self._reports.append((key, done))

    def collect(self) -> list[tuple[str, float | None]]:
        reports, self._reports = self._reports, []
        return reports
