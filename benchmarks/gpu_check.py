"""Check and time training and inference on a GPU. With --device cpu the same code runs on the CPU.

Each check runs in its own process, so a fatal CUDA error ends only that check, and the results file is rewritten after
each. No check starts or continues after --minutes. --small-images and --photos are the data for the throughput checks.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import closing, redirect_stdout, suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import islice

import psutil
from common import measure_interleaved_latencies, parse_arguments, run_toolkit, run_toolkit_json, write_results

from toolkit.models.architectures import DEFAULT_PHOTO_ARCH
from toolkit.records.runs import find_run

args = parse_arguments(
    __doc__,
    device="cuda",
    arch="residual25",
    small_images="cifar10",
    photos=None,
    photo_arch=DEFAULT_PHOTO_ARCH,
    train_options="",
    min_top1=0.85,
    seconds=1.5,
    minutes=7.5,
    checks="",
    worker_runs=None,
)
PROVIDER = "cpu" if args.device == "cpu" else "cuda"
RUN_NAME = "check"
LARGE_BATCH_FACTOR = 5


class NotRunError(Exception):
    """A check lacks its device, provider or data."""


def require_provider():
    from toolkit.runtime.backends import BACKENDS

    if reason := BACKENDS[PROVIDER].get_unavailable_reason():
        raise NotRunError(f"provider {PROVIDER}: {reason}")
    return BACKENDS[PROVIDER]


def prepare_trainer(dataset, arch, **options):
    """The splits and record that `train` would use, and a function from recipe changes to a new trainer."""
    from toolkit.data.sources import open_dataset
    from toolkit.models.architectures import resolve_architectures
    from toolkit.progress import ignore_progress
    from toolkit.training.capture import CapturedSteps
    from toolkit.training.devices import choose_device
    from toolkit.training.distributed import SINGLE_PROCESS_GROUP
    from toolkit.training.model_builder import build_initial_network
    from toolkit.training.options import ExecutionContext, TrainOptions
    from toolkit.training.plan import create_training_plans, create_training_splits
    from toolkit.training.trainer import Trainer

    context = ExecutionContext(choose_device(args.device), SINGLE_PROCESS_GROUP)
    train_options = TrainOptions(tuple(resolve_architectures([arch], None, None)), **options)
    splits, _ = create_training_splits(train_options, open_dataset(dataset), ignore_progress)
    (plan,) = create_training_plans(train_options, splits, context)
    weights = build_initial_network(splits, plan.record, context, plan.initial_weights).state_dict()

    def create_trainer(*, captured=False, compiled=False, **recipe_changes):
        record = replace(plan.record, recipe=replace(plan.record.recipe, **recipe_changes))
        network = build_initial_network(splits, record, context, weights)
        trainer = Trainer(network, splits, record, replace(context, compiled=compiled))
        if captured:  # as --compile does, but without compiling
            trainer.run_step = CapturedSteps(trainer.train_step, context.device)
        return trainer

    return splits, plan.record, create_trainer


def check_train():
    process = run_toolkit(
        "train", "--arch", args.arch, "--name", RUN_NAME, "--device", args.device, *args.train_options.split()
    )
    record = find_run(RUN_NAME).record
    assert min(score.top1 for score in record.results) >= args.min_top1, record.results
    scores = {f"top-1 at {score.size}": score.top1 for score in record.results}
    return {"device": record.device, "process seconds": process.seconds, "step seconds": record.seconds, **scores}


def check_export():
    process = run_toolkit("export", RUN_NAME)
    return {"process seconds": process.seconds, "precisions": find_run(RUN_NAME).list_exported_precisions()}


def check_bench():
    require_provider()
    rows = run_toolkit_json("bench", RUN_NAME, "--input-size", "28,40,56", "--seconds", args.seconds / 5)["rows"]
    assert not (errors := [error for row in rows for error in (row["error"], *row["on_cpu"]) if error]), errors
    assert any(row["provider"] == PROVIDER for row in rows), f"bench did not default to {PROVIDER}"
    assert min(row["top1"] for row in rows) >= args.min_top1, [row["top1"] for row in rows]
    return {
        f"{row['provider']} {row['precision']} at {row['size']}": {"top-1": row["top1"], "ms": row["p50_ms"]}
        for row in rows
    }


def check_parity():
    """The network in PyTorch on the device, and its file on the provider, against PyTorch on the CPU."""
    import onnx
    import torch

    from toolkit import load_model
    from toolkit.exporting.guards import VerificationCase
    from toolkit.exporting.limits import find_shape_limits
    from toolkit.exporting.reference import ReferenceModel
    from toolkit.exporting.verify import list_standard_cases, verify_graph

    backend, network = require_provider(), load_model(RUN_NAME)
    reference = ReferenceModel(network, network.spec.channels)
    cases = [
        VerificationCase(case)
        for case in list_standard_cases(find_shape_limits(reference, (32, 32)), (32, 32), [(56, 56)])
    ]
    parity = verify_graph(onnx.load(find_run(RUN_NAME).get_export_path("fp32")), reference, cases, backend.provider)
    images = reference.generate_images((8, 37, 50))
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = network(images)
        actual = network.to(args.device)(images.to(args.device)).cpu()
    torch_error = float((actual - expected).abs().max() / expected.abs().max())
    assert torch_error < 1e-4, torch_error
    return {"shapes": len(parity.cases), "runtime error": parity.max_error, "torch error": torch_error}


def check_capture():
    """Captured steps against ordinary ones: the distance between their weights, over the distance that they moved.

    CUDA's kernels are not deterministic, so a second ordinary run shows how much of that distance is noise.
    """
    import torch

    from toolkit.tuning.fake_quantization import FakeQuantizeMode

    if args.device == "cpu":
        raise NotRunError("CUDA graphs need a GPU")
    common = {"limit": 256, "batch_size": 32, "epochs": 3}
    cases = {
        "fast": ("sample", args.arch, {"sizes": (28, 40)}, {}),
        "classic": ("sample", args.arch, {"recipe": "classic"}, {}),
        "scratch": ("sample", "torchvision:resnet18", {"random_weights": True}, {}),
    }
    if args.photos:
        cases["pretrained"] = args.photos, args.photo_arch, {"sizes": (96, 128)}, {}
        cases["quantization-aware"] = args.photos, args.photo_arch, {"sizes": (96,)}, {"max_mixup": 0.5}

    def flatten_weights(trainer):
        return torch.cat([parameter.detach().flatten() for parameter in trainer.network.parameters()])

    results = {}
    for name, (dataset, arch, options, recipe_changes) in cases.items():
        _, _, create_trainer = prepare_trainer(dataset, arch, **common, **options)
        trainers = [create_trainer(captured=captured, **recipe_changes) for captured in (False, False, True)]
        initial_weights = flatten_weights(trainers[0])
        for trainer in trainers:
            if name == "quantization-aware":
                trainer.train_step.forward_mode = FakeQuantizeMode()
            list(trainer.iterate_steps())
        ordinary, repeated, captured = map(flatten_weights, trainers)
        noise, error = (
            float((other - ordinary).norm() / (ordinary - initial_weights).norm()) for other in (repeated, captured)
        )
        results[name] = {"graphs": len(trainers[-1].run_step.graphs), "captured": error, "repeated": noise}
    assert all(row["graphs"] and row["captured"] <= 2 * row["repeated"] + 1e-4 for row in results.values()), results
    return results


def measure_steps_per_second(steps):
    """The rate of the generator `steps`, after a warm-up."""
    import torch

    def read_clock():
        torch.zeros(1, device=args.device).item()  # waits for the device
        return time.perf_counter()

    with closing(steps):
        # A DataLoader has prefetched two batches per worker by the first step, so the warm-up is longer than that.
        list(islice(steps, 2 if args.device == "cpu" else 50))
        start, step_count = read_clock(), 0
        while time.perf_counter() - start < args.seconds:
            step_count += len(list(islice(steps, 2)))
        return step_count / (read_clock() - start)


def compare_throughput(dataset, arch, size, variants):
    """Images a second for the tuned loop and for each of our `variants`, by batch size, at one image size."""
    from tuned_loop import iterate_tuned_loop

    splits, record, create_trainer = prepare_trainer(dataset, arch, sizes=(size,), epochs=10_000)
    results = {}
    for batch_factor, options_by_name in variants.items():
        batch_size = record.recipe.batch_size * batch_factor
        speeds = {}
        for name, options in options_by_name.items():
            trainer = create_trainer(batch_size=batch_size, **options)
            trainer.validation_images = trainer.test_images = trainer.test_images[:0]  # the peer validates nothing
            speeds[name] = trainer.sampler.batch_length * measure_steps_per_second(trainer.iterate_steps())
        steps = iterate_tuned_loop(splits.dataset, trainer.sampler.train_indices, trainer.record, trainer.device)
        peer_speed = batch_size * measure_steps_per_second(steps)
        ratios = {f"{name} / tuned loop": speed / peer_speed for name, speed in speeds.items()}
        results[f"batch {batch_size}"] = {"tuned loop": peer_speed, **speeds, **ratios}
    return results


def list_variants():
    if args.device == "cpu":
        return {1: {"default": {}}}
    return {factor: {"default": {}, "captured": {"captured": True}} for factor in (1, LARGE_BATCH_FACTOR)}


def check_small_image_throughput():
    return compare_throughput(args.small_images, args.arch, 32, list_variants())


def check_photo_throughput():
    if not args.photos:
        raise NotRunError("give --photos DIRECTORY")
    return compare_throughput(args.photos, args.photo_arch, 224, list_variants())


def check_compiled_throughput():
    if args.device == "cpu":
        raise NotRunError("--compile gains nothing on the CPU")
    return compare_throughput(args.small_images, args.arch, 32, {1: {"compiled": {"compiled": True}}})


def check_inference():
    """Batch 1 at size 32: the fastest verified settings against a session with ONNX Runtime's defaults."""
    import numpy as np
    import onnxruntime

    from toolkit.benchmarking.settings import measure_settings
    from toolkit.records.settings import select_fastest
    from toolkit.runtime.locate import read_export
    from toolkit.runtime.runner import Runner

    backend, run, shape = require_provider(), find_run(RUN_NAME), (32, 32)
    models = {
        precision: read_export(run, precision)
        for precision in backend.precisions
        if precision in run.list_exported_precisions()
    }
    results = measure_settings(list(models.values()), backend, shape, seconds=args.seconds / 10)
    fastest = select_fastest(results)
    session = onnxruntime.InferenceSession(run.get_export_path("fp32"), providers=[backend.provider])
    assert session.get_providers()[0] == backend.provider
    tensors = list(np.random.default_rng(0).random((4, 1, run.record.network.channels, *shape), np.float32))
    runner = Runner(models[fastest.precision], backend, 1).with_settings(fastest.settings)
    calls = {
        "default session ms": (lambda tensor: session.run(None, {"image": tensor}), tensors),
        "fastest ms": (runner.get_call(1, shape), tensors),
    }
    latencies = measure_interleaved_latencies(calls, args.seconds)
    return {
        **latencies,
        "speedup": latencies["default session ms"] / latencies["fastest ms"],
        "fastest": f"{fastest.precision} {fastest.settings}",
        "settings": {f"{result.precision} {result.settings}": result.p50_ms or result.error for result in results},
    }


CHECKS = {
    check.__name__.removeprefix("check_"): check
    for check in (
        check_train,
        check_export,
        check_bench,
        check_parity,
        check_capture,
        check_small_image_throughput,
        check_photo_throughput,
        check_inference,
        check_compiled_throughput,
    )
}


def run_check(name):
    try:
        with redirect_stdout(sys.stderr):
            return {"state": "passed", "detail": CHECKS[name]()}
    except NotRunError as error:
        return {"state": "not run", "detail": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"state": "failed", "detail": f"{type(error).__name__}: {error}"}


def run_check_in_subprocess(name, runs_directory, timeout):
    if timeout <= 0:
        return {"state": "not run", "detail": "--minutes had passed"}
    command = [sys.executable, *sys.argv, "--checks", name, "--worker-runs", runs_directory]
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            for member in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            return {"state": "failed", "detail": f"timed out after {timeout:.0f} s"}
    if process.returncode:
        return {"state": "failed", "detail": f"exit status {process.returncode}"}
    return json.loads(output.splitlines()[-1], parse_float=lambda text: float(f"{float(text):.4g}"))


def main():
    deadline = time.monotonic() + 60 * args.minutes
    rows = []
    with tempfile.TemporaryDirectory() as runs_directory:
        for name in args.checks.split(",") if args.checks else CHECKS:
            start = time.monotonic()
            result = run_check_in_subprocess(name, runs_directory, deadline - start)
            rows.append({"check": name, "seconds": round(time.monotonic() - start), **result})
            print(json.dumps(rows[-1]), flush=True)
            write_results(args, f"gpu-check-{args.device.partition(':')[0]}", rows, torch=version("torch"))
    return any(row["state"] == "failed" for row in rows)


if args.worker_runs:
    os.environ["TOOLKIT_RUNS"] = args.worker_runs
    print(json.dumps(run_check(args.checks)))
else:
    sys.exit(main())
