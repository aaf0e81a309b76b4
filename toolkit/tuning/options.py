"""The options of `tune`."""

from dataclasses import dataclass

from toolkit.records.accuracy_checks import DEFAULT_KEEP_ACCURACY
from toolkit.records.data_sources import DataSourceLike
from toolkit.records.sizes import Size
from toolkit.runtime.backends import CPU
from toolkit.runtime.backends.base import Backend
from toolkit.runtime.model import NO_OVERRIDES, ModelMetadataOverrides


@dataclass(frozen=True)
class TuneOptions:
    """`keep` is the fraction of the accuracy to retain. `max_latency`, in milliseconds, replaces that objective.

    An empty tuple selects the default.
    """

    keep: float = DEFAULT_KEEP_ACCURACY
    max_latency: float | None = None
    minutes: float = 10.0
    backends: tuple[Backend, ...] = (CPU,)
    threads: tuple[int, ...] = ()
    sizes: tuple[Size, ...] = ()
    students: tuple[str, ...] = ()
    dataset: DataSourceLike | None = None
    unlabelled: str | None = None
    module: str | None = None
    device: str | None = None
    overrides: ModelMetadataOverrides = NO_OVERRIDES

    @property
    def lower_precisions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(precision for backend in self.backends for precision in backend.precisions[1:]))
