"""A benchmark as a picture. Needs the `plot` extra."""

from pathlib import Path

from ..format.errors import Error
from .timing import Benchmark


class Plot:
    """Made before the benchmark, so that a missing package or folder does not waste it."""

    def __init__(self, path: Path) -> None:
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise Error(f"a plot needs matplotlib: pip install matplotlib ({error})") from error
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise Error(f"{path}: a plot's name must end in .png, .svg or .pdf")
        if not path.parent.is_dir():
            raise Error(f"{path.parent}: no such folder")
        self._path, self._figure = path, Figure(figsize=(6.4, 4), layout="constrained")

    def save(self, benchmark: Benchmark) -> None:
        axes = self._figure.subplots()
        for label, field in zip(benchmark.labels, ("before_ms", "after_ms"), strict=True):
            points = sorted((each.context, getattr(each, field)) for each in benchmark.timings)
            if points[0][1] is not None:
                axes.plot(*zip(*points, strict=True), marker="o", label=label)
        axes.set(xlabel="Context (tokens)", ylabel="Decode time (ms a token)", xlim=0, ylim=0)
        axes.grid(alpha=0.3)
        axes.legend()
        self._figure.savefig(self._path, dpi=150)
