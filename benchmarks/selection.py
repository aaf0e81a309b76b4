"""Replay the selection of `tune` on stored logits: how often it misses its goal, and its mean lead.

The population is up to 1,500 training and validation images of --dataset; test images are not read. The models are
frozen networks at several sizes, with three kinds of classifier, whose margins are distributed as differently as those
of fine-tuned and distilled networks. Every logit is out of fold, and is stored in the --work directory.

A trial draws an original, a kind of classifier for its students, and a stratified validation split with replacement.
It selects the cheapest student that the rule accepts, or else the original. `miss %` counts the selections whose
population accuracy is over one point below the goal, and `below goal %` those that are below it at all. `lead` is the
geometric mean of the original's operations over the selection's. The oracle knows the population accuracies.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import timm
import torch
from common import parse_arguments, report_results
from PIL import Image
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from toolkit.data.dataset import TRAIN, VALIDATION
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.evaluation.images import wrap_with_shifted_views
from toolkit.evaluation.metrics import compute_accuracy, is_unbalanced
from toolkit.evaluation.retention import PairedPredictions
from toolkit.records.accuracy_checks import DEFAULT_KEEP_ACCURACY
from toolkit.records.runs import slugify
from toolkit.tuning.evidence import NO_PREDICTIONS, Assessment, predict_with_offsets

SIZES_BY_NETWORK = {
    "mobilenetv4_conv_small.e2400_r224_in1k": (96, 112, 136, 160, 192, 224),
    "mobilenetv3_small_100.lamb_in1k": (112, 160, 224),
    "mobilenetv3_large_100.ra_in1k": (112, 160),
    "resnet18.a1_in1k": (160,),
}
CLASSIFIERS = ("linear", "unbounded", "saturating")
POPULATION_SIZE = 1500
VIEW_COUNT = 3  # each image and two shifted copies
FOLD_COUNT = 3
TRAINING_STEPS = 120
MIN_STUDENT_COUNT = 4  # an original has at least this many cheaper models
VALIDATION_COUNTS = (150, 400)
MISS_TOLERANCE = 0.01
RULES = ("offsets (current)", "shifted copies (previous)", "offsets and shifted copies", "predictions alone", "oracle")


@dataclass(frozen=True, eq=False)
class StoredModel:
    operation_count: int
    logits: np.ndarray  # [images, views, classes]
    accuracy: float


def store_array(path, compute_array):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, compute_array())
    return np.load(path)


@torch.no_grad()
def extract_features(name, size):
    """`[images, views, features]` of the published network `name`, on images stretched to a square of `size`."""
    network = timm.create_model(name, pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))

    def load_image(index):
        image = Image.fromarray(dataset.images.get_image(index, None).transpose(1, 2, 0).squeeze()).convert("RGB")
        return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR)).transpose(2, 0, 1)

    def run_network(batch):
        return network((torch.from_numpy(batch) / 255 - mean) / std).half().numpy()

    run_views = wrap_with_shifted_views(run_network, 1, VIEW_COUNT)
    batches = np.array_split(indices, len(indices) // 16)
    return np.concatenate([run_views(np.stack([load_image(index) for index in batch])) for batch in batches])


def create_classifier(kind, feature_count):
    """The module and its label smoothing."""
    class_count = len(dataset.classes)
    if kind == "linear":
        return nn.Linear(feature_count, class_count), 0.1
    if kind == "unbounded":
        return nn.Sequential(nn.Linear(feature_count, 64), nn.ReLU(), nn.Linear(64, class_count)), 0.0
    layers = nn.Linear(feature_count, 64), nn.Tanh(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, class_count)
    return nn.Sequential(*layers), 0.1


def compute_out_of_fold_logits(features, kind):
    features = torch.from_numpy(features).float()
    features = (features - features.mean(dim=(0, 1))) / features.std()
    targets, folds = torch.from_numpy(labels), torch.arange(len(labels)) % FOLD_COUNT
    logits = torch.empty(*features.shape[:2], len(dataset.classes))
    for fold in range(FOLD_COUNT):
        classifier, smoothing = create_classifier(kind, features.shape[-1])
        compute_loss = nn.CrossEntropyLoss(1 / torch.bincount(targets), label_smoothing=smoothing)
        optimizer = torch.optim.AdamW(classifier.parameters(), 3e-3, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, TRAINING_STEPS)
        training_rows = torch.nonzero(folds != fold).ravel()
        for rows in training_rows[torch.randint(len(training_rows), (TRAINING_STEPS, 128))]:
            optimizer.zero_grad()
            compute_loss(classifier(features[rows, 0]), targets[rows]).backward()
            optimizer.step()
            schedule.step()
        logits[folds == fold] = classifier(features[folds == fold]).detach()
    return logits.numpy()


@cache
def count_operations(name, size):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        timm.create_model(name, num_classes=0).eval()(torch.empty(1, 3, size, size))
    return counter.get_total_flops()


def load_models(kind):
    """Every network and size with the classifier `kind`, cheapest first."""
    directory = args.work / f"selection-{slugify(dataset.name)}-{len(indices)}"

    def load_model(name, size):
        features = store_array(directory / f"{name}-{size}.npy", lambda: extract_features(name, size))
        logits = store_array(
            directory / f"{name}-{size}-{kind}.npy", lambda: compute_out_of_fold_logits(features, kind)
        )
        accuracy = compute_accuracy(logits[:, 0].argmax(axis=1), labels, balanced=is_balanced_metric)
        return StoredModel(count_operations(name, size), logits, accuracy)

    models = [load_model(name, size) for name, sizes in SIZES_BY_NETWORK.items() for size in sizes]
    return sorted(models, key=lambda model: model.operation_count)


def is_accepted(rule, original, student, sample):
    """The verdict of `rule` on the validation images `sample`."""
    if rule == "oracle":
        return student.accuracy >= DEFAULT_KEEP_ACCURACY * original.accuracy
    view_count = VIEW_COUNT if "shifted copies" in rule else 1
    predictions = []
    for model in (original, student):
        views = model.logits[sample, :view_count].swapaxes(0, 1)
        if "offsets" in rule:
            predictions.append(np.concatenate([predict_with_offsets(view, labels[sample]) for view in views]))
        else:
            predictions.append(views.argmax(axis=-1))
    pairs = PairedPredictions(*predictions, labels[sample], is_balanced_metric)
    return Assessment(pairs, NO_PREDICTIONS, NO_PREDICTIONS, DEFAULT_KEEP_ACCURACY).verdict == "passed"


def replay_selection(rule, validation_count):
    """Every rule gets the same trials."""
    random = np.random.default_rng(args.seed)
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    shortfalls, leads = [], []
    for _ in range(args.trials):
        original_kind, student_kind = random.choice(CLASSIFIERS, 2)
        position = random.integers(MIN_STUDENT_COUNT, len(models_by_kind[original_kind]))
        original = models_by_kind[original_kind][position]
        sample = np.concatenate([random.choice(m, round(validation_count * len(m) / len(labels))) for m in members])
        students = models_by_kind[student_kind][:position]
        chosen = next((student for student in students if is_accepted(rule, original, student, sample)), original)
        shortfalls.append(DEFAULT_KEEP_ACCURACY * original.accuracy - chosen.accuracy)
        leads.append(original.operation_count / chosen.operation_count)
    return {
        "validation images": validation_count,
        "rule": rule,
        "miss %": 100 * float(np.mean(np.greater(shortfalls, MISS_TOLERANCE))),
        "below goal %": 100 * float(np.mean(np.greater(shortfalls, 0))),
        "lead": float(np.exp(np.mean(np.log(leads)))),
    }


args = parse_arguments(__doc__, dataset=..., images=POPULATION_SIZE, trials=2000, seed=0)
torch.manual_seed(args.seed)
dataset = open_dataset(args.dataset)
splits = split_dataset(dataset)
indices = np.concatenate([splits.get_indices(TRAIN), splits.get_indices(VALIDATION)])
indices = np.random.default_rng(0).permutation(indices)[: args.images]
labels = dataset.labels[indices].astype(np.int64)
is_balanced_metric = is_unbalanced(labels)
models_by_kind = {kind: load_models(kind) for kind in CLASSIFIERS}
rows = [replay_selection(rule, count) for count in VALIDATION_COUNTS for rule in RULES]
report_results(
    args, f"selection-{slugify(dataset.name)}", rows, images=len(indices), trials=args.trials, seed=args.seed
)
