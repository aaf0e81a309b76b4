"""What the user asked `train` or `crossval` for, and where it runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from toolkit.errors import ToolkitError
from toolkit.records.data_sources import DataSourceLike
from toolkit.records.networks import ModelSource, NetworkSpec
from toolkit.records.normalization import Normalization
from toolkit.records.preprocessing import PreprocessingConfig
from toolkit.records.recipes import Preset
from toolkit.records.runs import Run, validate_run_name
from toolkit.records.sizes import Size

if TYPE_CHECKING:
    import torch

    from toolkit.training.distributed import ProcessGroup


@dataclass(frozen=True)
class TrainOptions:
    """None leaves a value to the recipe and the data. A network given as text is an external one's name."""

    networks: tuple[ModelSource | str, ...] = ()
    dataset: DataSourceLike = "sample"
    recipe: Literal["fast", "classic"] = "fast"
    preset: Preset | None = None
    epochs: int | None = None
    sizes: tuple[Size, ...] = ()
    batch_size: int | None = None
    lr: float | None = None
    flip: bool | None = None
    seed: int = 0
    limit: int | None = None
    name: str | None = None
    init: Run | None = None
    weights: Path | None = None
    random_weights: bool = False
    normalization: Normalization | None = None

    def __post_init__(self) -> None:
        """Reject the combinations that are invalid for any data, before the data is read."""
        if self.name is not None:
            validate_run_name(self.name)
        if sum(map(bool, (self.init, self.weights, self.random_weights))) > 1:
            raise ToolkitError("Give only one of --init, --weights and --random-weights.")
        if self.init and self.normalization:
            raise ToolkitError("--init keeps the parent's normalization. Leave --normalize out.")
        if self.preset == "accurate":
            self._require_pretrained_networks()
        for network in self.networks:
            if not isinstance(network, NetworkSpec):
                if self.recipe == "classic":
                    raise ToolkitError("The classic recipe is the built-in networks' own. Leave --recipe out.")
                continue
            if self.weights or self.normalization:
                raise ToolkitError(
                    f"The built-in {network.arch} takes no --weights or --normalize. To start from a run, use --init."
                )
            for size in self.sizes:
                PreprocessingConfig(network.channels, (network.smallest_side,) * 2).validate_size(size)

    def _require_pretrained_networks(self) -> None:
        networks = [self.init.record.network] if self.init else self.networks
        if built_in_network := next((network for network in networks if isinstance(network, NetworkSpec)), None):
            raise ToolkitError(
                f"--preset accurate needs a pretrained network, and {built_in_network.arch} is a built-in one. "
                "Leave --preset out."
            )
        if self.random_weights or self.recipe == "classic":
            option = "--random-weights" if self.random_weights else "--recipe classic"
            raise ToolkitError(f"--preset accurate needs pretrained weights. Leave {option} out.")


@dataclass(frozen=True)
class ExecutionContext:
    """How this process trains. None of it is stored, so a resumed run may have another."""

    device: "torch.device"
    processes: "ProcessGroup"
    compiled: bool = False
    modules: tuple[str, ...] = ()  # the factories that the user has named, and that may therefore be imported
