import hashlib
import itertools
import re
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    QUICK_TIMING_OPTIONS,
    build_trainer,
    create_color_image,
    create_context,
    create_smooth_image,
    get_cli_error,
    get_test_data_path,
    plan_run,
    run_cli,
    write_class_directories,
    write_onnx_file,
)

import toolkit
from toolkit.data.dataset import TEST, TRAIN, VALIDATION
from toolkit.data.leakage import create_selection_splits, load_seen_images, load_seen_images_for_file
from toolkit.data.sources import open_dataset
from toolkit.data.splits import split_dataset
from toolkit.models.networks import BuiltInNetwork
from toolkit.progress import ignore_progress
from toolkit.records.runs import find_run
from toolkit.runtime.locate import open_model
from toolkit.runtime.runner import Runner
from toolkit.training.trainer import DivergedError
from toolkit.tuning import distillation, trial_runner, tuner
from toolkit.tuning.distillation import Distiller, Teacher
from toolkit.tuning.fake_quantization import FakeQuantizeMode
from toolkit.tuning.networks import add_lower_precisions, open_original
from toolkit.tuning.objective import Objective
from toolkit.tuning.options import TuneOptions
from toolkit.tuning.search_space import create_small_students
from toolkit.tuning.unlabelled import add_unlabelled_images

TUNE = ("--provider", "cpu", "--threads", 1, "--json", "-")


def hash_files(directory):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in directory.iterdir() if path.is_file()}


@pytest.fixture
def short_search(use_short_search):
    return use_short_search()


@pytest.fixture
def worst_selection(monkeypatch):
    """Forces a bad choice on validation. The verdict on the test split is real."""
    monkeypatch.setattr(tuner, "select_best_candidate", lambda pool: min(pool.candidates, key=lambda c: c.accuracy))


def test_the_chosen_student_is_stored_as_a_run_and_the_original_is_unchanged(runs_directory, short_search):
    before = hash_files(runs_directory / "residual5-sample")
    result = run_cli("tune", "residual5-sample", "--keep-accuracy", "60%", *TUNE).json
    chosen, run = result["chosen"], find_run(result["run"])
    assert chosen["network"].startswith("small-")
    assert [candidate for candidate in result["candidates"] if candidate["fate"] == "chosen"] == [chosen]
    for candidate in result["candidates"]:
        assert candidate["acceptable"] == candidate["fate"].startswith(("chosen", "accepted"))
    trained_networks = {candidate["network"] for candidate in result["candidates"]} - {"original"}
    assert {s["network"] for s in result["students"] if " validation " in s["fate"]} == trained_networks
    assert 0 < chosen["loss_ruled_out"] < 0.4
    assert [c for c in result["candidates"] if c["serving"]] == [result["baseline"], chosen]
    assert (run.record.parent, run.record.main_size) == ("residual5-sample", chosen["height"])
    assert Path(chosen["model"]).parent == run.directory
    assert run.fingerprints_path.read_bytes() == find_run("residual5-sample").fingerprints_path.read_bytes()
    assert hash_files(runs_directory / "residual5-sample") == before
    rows = run_cli(
        "bench", run.name, "--precision", chosen["precision"], "--provider", "cpu", *QUICK_TIMING_OPTIONS, "--json", "-"
    ).json["rows"]
    assert rows[0]["top1"] == pytest.approx(chosen["test"])
    run_cli("export", run.name, "--precision", "fp32")
    assert "Using residual5-sample, spp-sample," in run_cli("report").err
    assert "Tuning residual5-sample" in Path("report.html").read_text(encoding="utf-8")


def test_a_temporary_slowdown_does_not_cause_slower_students_to_be_trained(
    runs_directory, short_search, use_fake_latencies
):
    def get_ms(candidate, measured):
        has_trained_student = any(c.network.name != "original" and c.assessment for c in measured)
        name = candidate.network.name
        ms = 1 if name == "original" else 0.02 if "64" in name else 0.01
        return 10 * ms if has_trained_student else ms

    use_fake_latencies(get_ms)
    options = "--keep-accuracy", "60%", "--input-size", 28, "--provider", "cpu", "--threads", 1
    output = run_cli("tune", "residual5-sample", *options).out
    assert re.search(r"small-16s-1x16-1x32 .* drop bound [\d.]+ points \(limit [\d.]+\), accepted\n", output)
    assert "small-16s-1x32-1x64" not in output
    assert "1 of 2 students were not trained: no faster than an accepted candidate (1)." in output


def test_a_disturbed_timing_does_not_make_a_student_faster_than_its_untrained_network(
    runs_directory, short_search, tmp_path, use_fake_latencies
):
    def get_ms(candidate, measured):
        if candidate.network.name == "original":
            return 1
        is_disturbed = not candidate.assessment and any(other.assessment for other in measured)
        return 0.5 if is_disturbed else 0.1

    use_fake_latencies(get_ms)
    options = TuneOptions(keep=0.3, threads=(1,), sizes=(28,))
    config = replace(short_search, small_layouts=short_search.small_layouts[:1])
    runner = tuner.Tuner(find_run("spp-sample"), options, config, tmp_path, ignore_progress).create_trial_runner()
    runner.train_and_evaluate(*runner.create_trials(), epochs=1)
    assert runner.get_best_latency_ms() == 0.1


def test_verdicts_do_not_depend_on_training_order(runs_directory, short_search, tmp_path):
    def get_verdicts(order):
        options = TuneOptions(keep=0.92, threads=(1,), sizes=(28,))
        stages = tuner.Tuner(find_run("residual5-sample"), options, short_search, tmp_path, ignore_progress)
        runner = stages.create_trial_runner()
        for trial in runner.create_trials()[::order]:
            runner.train_and_evaluate(trial, epochs=2)
        pool = stages.pool
        return {(c.network.name, c.model.precision): pool.objective.get_rejection_reason(c) for c in pool.candidates}

    verdicts = get_verdicts(1)
    assert len({network for network, _ in verdicts} - {"original"}) == 2
    assert get_verdicts(-1) == verdicts


@pytest.mark.parametrize("keep", [0.9, 1.0])
def test_keep_accuracy_applies_to_the_int8_check(runs_directory, tmp_path, keep):
    options = TuneOptions(keep=keep)
    network, target = open_original(find_run("spp-sample"), options, tmp_path, ignore_progress)
    assert [model.precision for model in network.models] == ["fp32"]  # the stored int8 file was checked for 0.99
    skipped = add_lower_precisions(network, replace(target.images.splits, limit=50), 28, options, tmp_path)
    if keep == 1:
        assert [model.precision for model in network.models] == ["fp32"]
        assert "100% of fp32's" in skipped["int8"]
    else:
        _, int8 = network.models
        assert [gate.keep for gate in open_model(int8.path).card.gates] == [keep]


def test_a_symmetric_int8_export_is_converted_again(runs_directory, tmp_path):
    def open_network():
        return open_original(find_run("spp-sample"), TuneOptions(), tmp_path, ignore_progress)

    assert open_network()[0].models[1].path == find_run("spp-sample").get_export_path("int8")
    toolkit.export("spp-sample", precision="int8", int8_scheme="symmetric")
    network, target = open_network()
    add_lower_precisions(network, replace(target.images.splits, limit=400), 28, TuneOptions(), tmp_path)
    _, int8 = network.models
    assert (int8.path.parent, open_model(int8.path).card.get_int8_scheme()) == (tmp_path, "asymmetric")


def test_a_student_that_diverges_while_it_is_timed_is_reported_as_an_error(runs_directory, short_search, monkeypatch):
    monkeypatch.setattr(distillation, "TEMPERATURE", float("nan"))
    students = run_cli("tune", "residual5-sample", "--input-size", 28, *TUNE).json["students"]
    trained = [student["fate"] for student in students if "no faster" not in student["fate"]]
    assert trained
    assert set(trained) == {"error: the loss became NaN while its first steps were timed"}


def test_checked_int8_of_the_original_is_accepted_on_few_images(photo_directory):
    result = run_cli("tune", "[b]p", "--minutes", 0.01, *TUNE).json
    main_size = result["baseline"]["size"]
    (int8,) = (c for c in result["candidates"] if (c["precision"], c["size"]) == ("int8", main_size))
    assert int8["acceptable"]


def test_all_latencies_in_the_result_come_from_one_measurement(runs_directory, use_fake_latencies):
    measurement_numbers = itertools.count(1)
    slowdown = 0

    def get_ms(candidate, measured):
        nonlocal slowdown
        if candidate is measured[0]:
            slowdown = next(measurement_numbers)
        return slowdown * candidate.size / 1024

    use_fake_latencies(get_ms)
    candidates = run_cli("tune", "residual5-sample", "--minutes", 0.1, *TUNE).json["candidates"]
    assert len(candidates) > 4
    assert len({candidate["p50_ms"] / candidate["height"] for candidate in candidates}) == 1


def test_a_student_accepted_in_fp32_only_gets_quantization_aware_training(
    runs_directory, short_search, use_fake_latencies, monkeypatch
):
    def get_rejection_reason(objective, candidate, real=Objective.get_rejection_reason):
        is_plain_int8 = candidate.model.precision == "int8" and not candidate.network.record.recipe.simulate_int8
        return "rejected" if is_plain_int8 else real(objective, candidate)

    use_fake_latencies(
        lambda c, _: 1 if c.network.name == "original" else 0.01 if c.model.precision == "int8" else 0.02
    )
    monkeypatch.setattr(Objective, "get_rejection_reason", get_rejection_reason)
    outcome = run_cli("tune", "residual5-sample", "--keep-accuracy", "60%", "--input-size", 28, *TUNE)
    assert "accepted in fp32 only" in outcome.err
    chosen = outcome.json["chosen"]
    recipe = find_run(outcome.json["run"]).record.recipe
    assert (chosen["precision"], recipe.simulate_int8) == ("int8", True)
    first_round_epochs = min(c["epochs"] for c in outcome.json["candidates"] if c["network"] == chosen["network"])
    assert chosen["epochs"] == first_round_epochs + recipe.epochs


def test_an_unreachable_latency_limit_is_reported_as_missed(runs_directory):
    outcome = run_cli(
        "tune", "spp-sample", "--max-latency", 1e-6, "--minutes", 0.01, "--input-size", 28, *TUNE, status=1
    )
    assert "MISSED" in outcome.err
    assert "either" in get_cli_error("tune", "spp-sample", "--max-latency", 1, "--keep-accuracy", 99)


def test_a_choice_that_fails_on_the_test_split_is_not_recommended(runs_directory, worst_selection):
    outcome = run_cli("tune", "residual5-sample", "--minutes", 0.1, "--input-size", 12, *TUNE, status=1)
    assert "The original is unchanged" in outcome.err
    run_cli("report", "residual5-sample")
    page = Path("report.html").read_text(encoding="utf-8")
    assert (".onnx misses its goal" in page, "Ship residual5" in page) == (True, False)


@pytest.mark.parametrize("source_kind", ["run", "unexported run", "file"])
def test_result_stands_for_the_original_after_a_miss(runs_directory, worst_selection, source_kind):
    original_path = runs_directory / "residual5-sample/model.fp32.onnx"
    original_size = open_model(original_path).get_main_size()
    if source_kind == "unexported run":
        original_path.unlink()
    source = original_path if source_kind == "file" else "residual5-sample"
    result = toolkit.tune(source, dataset="sample", minutes=0.1, input_size=12, provider="cpu", threads=1)
    assert not result.met_target
    with pytest.warns(UserWarning, match="missed its goal"):
        assert toolkit.Classifier(result).input_size == original_size
    with pytest.warns(UserWarning, match="missed its goal"):
        rows = toolkit.benchmark(result, dataset="sample", input_sizes=original_size, precisions="fp32", seconds=0.01)
    assert rows[0].top1 == pytest.approx(result.baseline.test)
    assert toolkit.Classifier(result.run or result.chosen.model).input_size == 12


def test_deployment_code_names_the_original_after_a_miss(runs_directory):
    options = "--max-latency", 1e-6, "--minutes", 0.01, "--input-size", 16, "--provider", "cpu", "--threads", 1
    deployment = run_cli("tune", "residual5-sample", *options, status=1).out.split("Deploy the original:")[1]
    assert "model.fp32.onnx" in deployment
    assert "tuned" not in deployment


def test_a_tuned_run_records_where_moved_data_is_now(photo_directory):
    moved = photo_directory.rename("elsewhere").resolve()
    for export in Path("trained/[b]p").glob("*.onnx"):
        export.unlink()  # so that even the original, should it win, is stored as a new run
    result = run_cli("tune", "[b]p", "--dataset", moved, "--minutes", 0.01, "--input-size", 48, *TUNE).json
    assert find_run(result["run"]).record.data.source == str(moved)


def test_a_file_is_not_validated_on_its_training_images(photo_directory):
    (photo_directory / "train").mkdir()
    for directory in sorted(set(photo_directory.iterdir()) - {photo_directory / "train"}):
        directory.rename(photo_directory / "train" / directory.name)
    write_class_directories(photo_directory / "test", {"=1+1": 3, "[red]": 3}, seed=1000)
    model, dataset = open_model("[b]p"), open_dataset(photo_directory)
    seen = load_seen_images_for_file(model.card, model.path)
    assert seen.compute_seen_mask(dataset).sum() == 58
    validation = create_selection_splits(dataset, model.card.data, dataset.labels, seen).get_indices(VALIDATION)
    assert (len(validation), seen.compute_seen_mask(dataset)[validation].any()) == (8, False)


def test_a_tuned_file_has_its_own_card_and_checksum(runs_directory):
    options = "--dataset", "sample", "--keep-accuracy", "50%", "--input-size", 16, "--minutes", 0.01
    chosen = run_cli("tune", runs_directory / "residual5-sample/model.fp32.onnx", *options, *TUNE).json["chosen"]
    model = open_model(chosen["model"])
    assert (model.is_verified, model.card.precision, model.get_main_size()) == (
        True,
        chosen["precision"],
        chosen["size"],
    )


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (DivergedError, 0)])
def test_an_interrupted_or_diverging_student_loses_no_finished_candidate(
    runs_directory, short_search, monkeypatch, error, status
):
    trained_networks = []

    def train(trainer, target_accuracy, *arguments, real=trial_runner.train_with_early_stopping, **keywords):
        trained_networks.append(trainer.record.network.arch)
        if len(trained_networks) > 1:
            raise error
        return real(trainer, 0, *arguments, **keywords)

    monkeypatch.setattr(trial_runner, "train_with_early_stopping", train)
    result = run_cli(
        "tune", "residual5-sample", "--keep-accuracy", "100%", "--input-size", 28, *TUNE, status=status
    ).json
    first_network, second_network = trained_networks
    assert {candidate["network"] for candidate in result["candidates"]} == {"original", first_network}
    (fate,) = (student["fate"] for student in result["students"] if student["network"] == second_network)
    assert ("interrupted" if error is KeyboardInterrupt else "error") in fate
    assert Path(result["chosen"]["model"]).is_file()
    assert len(list(runs_directory.glob("residual5-sample/results/tune-*.json"))) == 1


def test_a_bare_file_without_data_keeps_its_outputs():
    write_onnx_file("m.onnx", "g (float[n,3,8,8] x) => (float[n,3,1,1] y) { y = GlobalAveragePool(x) }")
    before = hash_files(Path())
    output = run_cli("tune", "m.onnx", "--provider", "cpu", "--threads", 1).out
    assert hash_files(Path()) == before
    source = textwrap.dedent(output[output.index("  # With ") :])
    assert "InferenceSession('m.onnx'" in source
    exec(source, namespace := {})
    images = np.random.default_rng(0).random((1, 3, 8, 8), np.float32)
    np.testing.assert_allclose(namespace["run"](images).ravel(), images.mean(axis=(2, 3)).ravel(), rtol=1e-5)


def test_a_bare_file_is_evaluated_in_int8():
    result = run_cli(
        "tune", get_test_data_path("mnist-8.onnx"), "--dataset", get_test_data_path("mnist"), "--minutes", 0.3, *TUNE
    ).json
    assert {candidate["precision"] for candidate in result["candidates"]} == {"fp32", "int8"}
    assert result["baseline"]["test"] == pytest.approx(0.989)
    assert Path(result["chosen"]["model"]).is_file()


def test_a_student_of_a_bare_file_keeps_its_class_order(tmp_path, use_short_search):
    use_short_search(max_base_images=500)
    slow = "g (float[n,3,256,256] x) => (float[n,3] y) { e = Erf(x) p = GlobalAveragePool(e) y = Flatten(p) }"
    write_class_directories(tmp_path / "d", {"red": 60, "green": 60, "blue": 60})
    write_class_directories(tmp_path / "more", {"red": 5, "blue": 5}, seed=500)
    options = "--dataset", "d", "--classes", "red,green,blue", "--unlabelled", "more", "--keep-accuracy", "80%"
    result = run_cli("tune", write_onnx_file("m.onnx", slow), *options, *TUNE).json
    run = find_run(result["run"])
    assert (run.record.classes, run.record.data.train) == (("red", "green", "blue"), 126)
    assert len(load_seen_images(run).fingerprints) == 126 + 8
    assert toolkit.Classifier(result["chosen"]["model"]).predict(create_color_image((220, 40, 40)))[0].index == 0


def test_an_undownloadable_student_is_reported_and_skipped(photo_directory):
    options = "--students", "timm:resnet18", "--provider", "cpu,openvino", "--input-size", 48, "--threads", 1
    result = run_cli("tune", "[b]p", *options, "--json", "-").json
    assert "Could not download" in result["students"][0]["fate"]
    low, high = result["test_balanced_interval"]
    assert low < result["test"]["candidate"] <= high
    assert {candidate["provider"] for candidate in result["candidates"]} == {"cpu", "openvino"}


def test_unlabelled_duplicates_of_held_out_images_are_excluded():
    for number in range(60):
        targets = [(f"d/{number % 2}", "png"), ("more", "jpg")] if number < 40 else [("more", "jpg")]
        for directory, suffix in targets:
            Path(directory).mkdir(parents=True, exist_ok=True)
            create_smooth_image(number).save(f"{directory}/{number}.{suffix}")
    data = add_unlabelled_images(split_dataset(open_dataset("d")), "more", ignore_progress)
    training, held_out, evidence = (
        {Path(data.splits.dataset.images.paths[index]).stem for index in indices}
        for indices in (
            data.splits.get_indices(TRAIN),
            np.flatnonzero(np.isin(data.splits.assignment, (VALIDATION, TEST))),
            data.agreement_images.indices,
        )
    )
    assert (len(training), len(held_out), len(evidence), len(training | held_out | evidence)) == (44, 12, 4, 60)


def test_distillation_is_more_accurate_than_labels_alone(runs_directory):
    """With 60 labels, and the teacher's predictions for the other images."""
    record, splits = plan_run("spp", limit=None, epochs=1, sizes=(28,))
    labelled = replace(splits, limit=60)
    unlabelled = np.setdiff1d(splits.get_indices(TRAIN), labelled.get_indices(TRAIN))
    hidden = replace(splits, labels=np.where(np.isin(np.arange(8000), unlabelled), 0, splits.labels))
    distilled = Distiller(
        Teacher(Runner(open_model("residual5-sample")), 28, hidden, unlabelled), create_context()
    ).create_trainer(record, {})
    supervised = build_trainer(
        replace(record, recipe=replace(record.recipe, epochs=distilled.sampler.step_count)), labelled
    )
    for trainer in (distilled, supervised):
        list(trainer.iterate_steps())
    supervised.validation_images = distilled.validation_images
    assert distilled.run_validation() > supervised.run_validation() + 0.05


def test_fake_quantization_equalizes_channels_and_corrects_the_bias():
    torch.manual_seed(0)
    layer, channel_scales = torch.nn.Conv2d(8, 8, 3, groups=8), torch.logspace(0, 2, 8).view(-1, 1, 1)
    images = torch.rand(8, 8, 32, 32) * channel_scales
    with FakeQuantizeMode():
        quantized = layer(images)
    errors = (quantized - layer(images)) / channel_scales
    assert errors.std(dim=(0, 2, 3)).max() < 0.01  # with one scale for all channels, the smallest has 0.06
    assert errors.mean(dim=(0, 2, 3)).abs().max() < 5e-4


def test_fake_quantization_has_a_straight_through_gradient():
    torch.manual_seed(0)
    layer, images = torch.nn.Conv2d(3, 4, 3), torch.rand(2, 3, 8, 8)
    with FakeQuantizeMode():
        quantized = layer(images)
    assert 1e-4 < (quantized - layer(images)).abs().max() < 0.03
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), layer.weight)[0] for y in (quantized, layer(images))), atol=0.1, rtol=0
    )


@pytest.mark.parametrize(("size", "stages"), [(8, {2}), (28, {2}), (32, {2, 3}), ((16, 64), {2}), (96, {2, 3})])
def test_small_students_accept_their_size_and_have_unique_names(size, stages):
    specs = create_small_students(size)
    assert len({spec.arch for spec in specs}) == len(specs) >= 10
    assert {len(spec.stages) for spec in specs} == stages
    images = torch.rand(1, 3, *(size if isinstance(size, tuple) else (size, size)))
    assert all(BuiltInNetwork(spec).eval()(images).shape == (1, 10) for spec in specs)
