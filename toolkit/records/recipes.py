"""A training recipe, as run.json stores it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from toolkit.records.preprocessing import PositiveInt

Preset = Literal["compact", "accurate"]


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of the training loop. The defaults disable every optional feature."""

    name: str
    optimizer: Literal["adam", "muon", "sgd"]
    epochs: Annotated[int, Meta(ge=0)]  # 0 keeps the weights as `init` leaves them
    batch_size: PositiveInt
    lr: float
    init: Literal["glorot", "lecun", "fast", "linear probe", "tuned linear probe", "default"]

    l2_penalty: float | None = None  # of the tuned linear probe; None until it is fitted
    adam_lr: float = 0.0  # with Muon, the learning rate of the parameters that Adam optimizes
    adam_epsilon: float = 1e-8
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float | None = None  # maximum gradient norm
    relative_lr: bool = False  # each tensor's learning rate is `lr` times the magnitude of its initial values
    first_layer_rate: float = (
        1.0  # with `relative_lr`, the multiplier of the first trained layer; it rises to 1 at the last
    )
    muon_layers: str = ""  # the submodule whose 3x3 convolutions Muon optimizes
    muon_matrices: tuple[str, ...] = ()  # the linear weights that Muon also optimizes
    norm_rate: float = 1.0  # multiplier of `adam_lr` for batch norm weights and biases
    residual_scale: float = 0.2  # with the fast `init`, the initial scale of a residual branch
    zero_sum: tuple[str, ...] = ()  # weights whose rows are initialized to sum to 0, and keep their sum
    frozen_layers: float = 0.0  # fraction of the layers that are frozen, counted from the input
    schedule: Literal["constant", "triangle"] = "constant"
    warmup: float = 0.0  # fraction of the steps
    keep_best: bool = False  # keep the weights with the best validation score, the initial ones included
    require_gain: bool = False  # with `keep_best`, an epoch must exceed the initial score by one standard error

    label_smoothing: float = 0.0
    dropout: bool = False
    mixed_precision: bool = False
    simulate_int8: bool = False
    norm_momentum: float = 0.1
    joint_norm: bool = False  # batch norm computes its statistics over all the shapes in a batch
    frozen_norm: bool = False  # batch norm keeps its initial running statistics
    fresh_norm: bool = False  # batch norm statistics are re-estimated after each epoch

    shift: float = 0.0  # maximum translation, as a fraction of the longer side
    crop_area: float = 1.0  # minimum area of a random crop, as a fraction of the image
    flip: bool = False
    max_mixup: float = 0.0  # maximum mixup weight of the second image; mixup applies to half of the images
    balance: bool = False  # sample every class with equal probability
    importance_sampling: bool = False  # oversample the images with low confidence in the previous epoch
    size_weights: tuple[float, ...] = (1.0,)  # the sampling weight of each trained size
    mixed_phase: float = 0.0  # fraction of the steps, at the end, in which each batch mixes all sizes
    mixed_weights: tuple[float, ...] = (1.0,)  # the weight of each size in such a batch
