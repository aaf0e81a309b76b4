"""Comparing a model with its update, which has more images and a new class, in every way."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import QUICK_TIMING_OPTIONS, create_smooth_image, get_cli_error, run_cli

import toolkit
from toolkit.records.results import read_result

BENCH_OPTIONS = ("--provider", "cpu", *QUICK_TIMING_OPTIONS)
SHARED_NOTE = "on 18 images that neither model trained on, in the classes that both know"


def save_images(directory, seeds):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        create_smooth_image(seed, (32, 32)).save(Path(directory, f"{seed}.png"))


@pytest.fixture(scope="module")
def update_directory(tmp_path_factory):
    """v1 has 12 test images of b and c. v2 adds 6 of those and 6 of a, which shifts the class indices."""
    directory = tmp_path_factory.mktemp("update")
    options = "--dataset", "d", "--epochs", 2, "--input-size", 16, "--device", "cpu"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        save_images("d/b", range(40))
        save_images("d/c", range(100, 140))
        run_cli("train", "--arch", "spp", "--name", "v1", *options)
        run_cli("export", "v1", "--precision", "fp32")
        run_cli("bench", "v1", *BENCH_OPTIONS, "--json", "stored.json")
        save_images("d/b", range(40, 60))
        save_images("d/c", range(140, 160))
        save_images("d/a", range(200, 240))
        run_cli("train", "--init", "v1", "--name", "v2", *options)
        run_cli("export", "v2", "--precision", "fp32")
        run_cli("bench", "v2", *BENCH_OPTIONS, "--json", "new.json")
    return directory


@pytest.fixture(autouse=True)
def copied_runs(update_directory, tmp_path):
    shutil.copytree(update_directory, tmp_path, dirs_exist_ok=True)


def get_new_class_metrics():
    """The metrics of class a when v2 is benchmarked alone."""
    return read_result(Path("new.json")).rows[0].per_class[0]


def count_correct(result, image_ids):
    data = result.data[0]
    items = zip(data.image_ids, data.labels, result.rows[0].predictions, strict=True)
    return sum(label == prediction for image_id, label, prediction in items if image_id in image_ids)


@pytest.mark.parametrize(
    "arguments", [("v1", "v2"), ("v1", "v2", "--dataset", "d"), ("trained/v1/model.fp32.onnx", "v2")]
)
def test_bench_scores_both_on_shared_images_and_lists_the_new_class(arguments):
    output = run_cli("bench", *arguments, *BENCH_OPTIONS, "--json", "both.json").out
    assert (output.count(SHARED_NOTE), output.count("New classes")) == (2, 1)
    result = read_result(Path("both.json"))
    old_data, new_data = result.data
    assert old_data.image_ids == new_data.image_ids
    assert set(old_data.image_ids) > set(read_result(Path("stored.json")).data[0].image_ids)
    assert (old_data.unknown_classes, new_data.unknown_classes) == (("a",), ())
    assert [row.new_classes for row in result.rows] == [(), (get_new_class_metrics(),)]
    assert result.rows[1].correct == count_correct(read_result(Path("new.json")), new_data.image_ids)
    output = run_cli(
        "compare", "both.json", "--across", "model", "--only", "accuracy", "--max-accuracy-drop", "99%"
    ).out
    assert all(text in output for text in (SHARED_NOTE, "New classes"))
    assert SHARED_NOTE in toolkit.report("v2").path.read_text(encoding="utf-8")


def test_split_and_limit_select_the_same_images_for_both():
    result = toolkit.benchmark(["v2", "v1"], split="validation", limit=10, providers=["cpu"], seconds=0.01).result
    assert [(len(data.labels), data.description) for data in result.data] == [(10, "validation images")] * 2
    assert result.data[0].image_ids == result.data[1].image_ids
    assert set(result.data[0].image_ids).isdisjoint(read_result(Path("new.json")).data[0].image_ids)


def test_a_deployed_file_without_its_run_is_compared_on_its_descendant_s_test_images():
    shutil.move("trained/v1/model.fp32.onnx", "deployed.onnx")
    shutil.rmtree("trained/v1")
    assert "too high" in get_cli_error("bench", "deployed.onnx", "--dataset", "d", *BENCH_OPTIONS)
    assert SHARED_NOTE in run_cli("bench", "deployed.onnx", "v2", "--dataset", "d", *BENCH_OPTIONS).out
    assert toolkit.mistakes("v2", against="deployed.onnx").images == 18


def test_a_model_trained_from_scratch_is_not_scored_on_the_other_s_training_images():
    toolkit.export(
        toolkit.train(arch="spp", dataset="d", name="v3", epochs=1, input_size=16, device="cpu"), precision="fp32"
    )
    unseen_ids, test_ids = (
        set(toolkit.benchmark(name, dataset="d", providers=["cpu"], seconds=0.01).result.data[0].image_ids)
        for name in ("v1", "v3")
    )
    result = toolkit.benchmark(["v1", "v3"], dataset="d", providers=["cpu"], seconds=0.01).result
    assert [set(data.image_ids) for data in result.data] == [unseen_ids & test_ids] * 2
    assert 0 < len(unseen_ids & test_ids) < 18
    assert result.data[0].left_out == 18 - len(unseen_ids & test_ids)


def test_compare_pairs_the_images_of_separate_results():
    old, new = (read_result(Path(name)) for name in ("stored.json", "new.json"))
    (change,) = toolkit.compare(old, new, only="accuracy")
    images = change.scored_images
    assert (images.count, images.new_classes) == (12, (get_new_class_metrics(),))
    assert images.old_accuracy == pytest.approx(old.rows[0].top1)
    assert images.new_accuracy == pytest.approx(count_correct(new, old.data[0].image_ids) / 12)
    assert change.accuracy == pytest.approx(images.new_accuracy - images.old_accuracy)
    options = "--only", "accuracy", "--max-accuracy-drop", "99%"
    assert "the new model lacks: a." in run_cli("compare", "new.json", "stored.json", *options).out
    output = run_cli("bench", "v1", "--dataset", "d", *BENCH_OPTIONS, "--json", "old.json").out
    assert "Left out the classes that the model lacks: a." in output
    assert SHARED_NOTE in run_cli("compare", "old.json", "new.json", *options).out


def test_compare_finds_a_regression_on_the_shared_images():
    def set_predictions(name, get_prediction):
        result = read_result(Path(name))
        predictions = tuple(map(get_prediction, result.data[0].labels))
        return replace(result, rows=(replace(result.rows[0], predictions=predictions),))

    old = set_predictions("stored.json", lambda label: label)
    assert toolkit.compare(old, set_predictions("new.json", lambda label: label), only="accuracy").regressed == 0
    (change,) = toolkit.compare(old, set_predictions("new.json", lambda _: 0), only="accuracy")  # always the new class
    assert change.regressions[0] == "less accurate (12 lost, 0 gained)"


def test_compare_names_the_remedy_for_a_result_without_image_ids():
    stored = json.loads(Path("stored.json").read_bytes()) | {"format": 1}
    del stored["data"][0]["image_ids"]
    Path("stored.json").write_text(json.dumps(stored), encoding="utf-8")
    assert "--across model" in get_cli_error("compare", "stored.json", "new.json")


def test_models_at_different_main_sizes_are_paired():
    result = toolkit.benchmark(["v1", "v2"], providers=["cpu"], seconds=0.01).result
    rows = result.rows[0], replace(result.rows[1], size=24, main_size=24, height=24, width=24)
    (change,) = toolkit.compare(replace(result, rows=rows), across="model")
    assert change.name == "v2 fp32 at 24 against v1 at 16"


def test_mistakes_against_works_in_both_directions():
    forward = toolkit.mistakes("v2", against="v1")
    backward = toolkit.mistakes("v1", against="v2")
    assert (forward.images, backward.images) == (18, 18)
    assert {(item.path, item.label, item.other_label) for item in forward} == {
        (item.path, item.other_label, item.label) for item in backward
    }
    assert forward.new_classes == backward.new_classes == {"v2": (get_new_class_metrics(),)}
    output = run_cli("mistakes", "v2", "--against", "v1").out
    assert all(text in output for text in (SHARED_NOTE, "New classes", "one model lacks: a."))


def test_a_misspelled_class_is_still_an_error():
    Path("d/c").rename("d/see")
    assert "classes that the model lacks: see" in get_cli_error("bench", "v2", "--dataset", "d", *BENCH_OPTIONS)
