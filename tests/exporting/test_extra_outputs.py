"""`export --extra-outputs` and `--min-recall` on a trained run, and the commands that use those files."""

import base64
import io
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from PIL import Image
from support import QUICK_TIMING_OPTIONS, create_smooth_image, get_cli_error, run_cli

import toolkit
from toolkit.exporting.outputs import embedding_check
from toolkit.runtime.model import read_model

ALL_OUTPUTS = "embedding,ood_score,heatmap"
COLORS = {"blue": (40, 60, 220), "green": (40, 200, 60), "red": (220, 40, 40)}
IMAGE_SHAPE = (32, 32)
OBJECT_SIDE = 10
MISLABELLED_PATH = Path("spots/val/blue/mislabelled.png")  # in the training split, it may be memorized


def create_spot_image(generator, label, shape=IMAGE_SHAPE, side=OBJECT_SIDE):
    """Return gray noise with a square of the color `label` pasted on it, and the square's slices."""
    pixels = generator.integers(90, 160, (*shape, 1)).repeat(3, axis=2)
    region = tuple(slice(start := generator.integers(length - side + 1), start + side) for length in shape)
    pixels[region] = COLORS[label] + generator.integers(-30, 30, (side, side, 3))
    return pixels.astype(np.uint8), region


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path)


@pytest.fixture(scope="module")
def spots_workflow(tmp_path_factory):
    """Train and export a run with every output. One in five held-out "red" images is green, and so is missed."""
    directory = tmp_path_factory.mktemp("spots")
    generator = np.random.default_rng(0)
    for split, count in {"train": 80, "val": 40, "test": 60}.items():
        for label in COLORS:
            for index in range(count):
                color = "green" if label == "red" and split != "train" and index % 5 == 0 else label
                write_image(directory / f"spots/{split}/{label}/{index}.png", create_spot_image(generator, color)[0])
    write_image(directory / MISLABELLED_PATH, create_spot_image(generator, "red")[0])
    for seed in range(20):
        write_image(directory / f"unrelated/{seed}.png", create_smooth_image(seed, IMAGE_SHAPE))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        network = ("--arch", "residual5", "--head", "spp", "--input-size", 32)
        run_cli("train", *network, "--dataset", "spots", "--name", "spots", "--epochs", 6, "--device", "cpu")
        run_cli("export", "--precision", "fp32", "-o", "plain.onnx")
        return directory, run_cli("export", "--precision", "fp32,int8", "--extra-outputs", ALL_OUTPUTS)


@pytest.fixture(autouse=True)
def spots_directory(spots_workflow, tmp_path):
    shutil.copytree(spots_workflow[0], tmp_path, dirs_exist_ok=True)


def get_export_path(precision="fp32"):
    return Path(f"trained/spots/model.{precision}.onnx")


def open_session(path):
    return ort.InferenceSession(path, providers=["CPUExecutionProvider"])


def list_output_names(path):
    return [output.name for output in open_session(path).get_outputs()]


def test_outputs_follow_unchanged_logits_and_card_lists_them(spots_workflow):
    assert list_output_names("plain.onnx") == ["logits"]
    for precision in ("fp32", "int8"):
        assert list_output_names(get_export_path(precision)) == ["logits", *ALL_OUTPUTS.split(",")]
        assert read_model(get_export_path(precision)).card.extra_outputs == tuple(ALL_OUTPUTS.split(","))
    feed = {"image": np.random.default_rng(0).random((3, 3, 40, 56), np.float32)}
    logits, embedding, ood_score, heatmap = open_session(get_export_path()).run(None, feed)
    np.testing.assert_allclose(logits, open_session("plain.onnx").run(None, feed)[0], atol=1e-5)
    assert [embedding.shape, ood_score.shape, heatmap.shape] == [(3, 100), (3,), (3, 20, 28)]
    assert "rejects about 5% of known images" in " ".join(spots_workflow[1].out.split())


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_unrelated_images_are_rejected_and_few_known_ones(precision):
    classifier = toolkit.Classifier("spots", precision=precision)
    assert np.mean([item.unknown for item in classifier.predict("spots/val", reject_unknown=True)]) <= 0.05
    assert 0 < np.mean([item.unknown for item in classifier.predict("spots/test", reject_unknown=True)]) < 0.12
    predictions = classifier.predict("unrelated", min_probability=1, reject_unknown=True)
    assert {(item.label, item.index, item.unknown, item.unsure) for item in predictions} == {
        ("unknown", -1, True, False)
    }
    (prediction,) = classifier.predict(np.asarray(Image.open("unrelated/0.png")))
    assert (prediction.label in COLORS, prediction.unknown) == (True, False)
    assert prediction.ood_score == pytest.approx(predictions[0].ood_score, 1e-3)
    with pytest.warns(UserWarning, match="fitted at size 32, and may not hold at 48"):
        classifier.predict("unrelated/0.png", input_size=48, reject_unknown=True)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_heatmap_covers_the_image_and_has_a_peak_of_one(precision):
    image, _ = create_spot_image(np.random.default_rng(1), "red", (90, 100), 30)
    (heatmap,) = toolkit.Classifier("spots", precision=precision).compute_heatmaps(image)
    assert (heatmap.shape, heatmap.dtype.name, heatmap.max()) == ((90, 100), "float32", 1)
    assert heatmap.min() >= 0


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_heatmap_peaks_on_pasted_object(precision):
    generator = np.random.default_rng(1)
    images, regions = zip(
        *(create_spot_image(generator, label, (90, 100), 30) for label in [*COLORS] * 20), strict=True
    )
    heatmaps = toolkit.Classifier("spots", precision=precision).compute_heatmaps(images)
    assert np.mean([heatmap[region].max() == 1 for heatmap, region in zip(heatmaps, regions, strict=True)]) >= 0.9


@pytest.mark.parametrize("mode", ["plain", "binding"])
def test_embeddings_keep_image_order_in_padded_batches(mode):
    classifier = toolkit.Classifier("spots", mode=mode)
    paths = [f"spots/test/{label}/1.png" for label in COLORS]
    embeddings = classifier.compute_embeddings(paths)
    assert (embeddings.shape, embeddings.dtype) == ((3, 100), np.float32)
    np.testing.assert_allclose(embeddings, [classifier.compute_embeddings(path)[0] for path in paths], atol=1e-4)
    assert classifier.compute_embeddings([]).shape == (0, 100)


def test_embedding_similarity_counts_in_accuracy_check(spots_workflow, monkeypatch):
    fp32, int8 = (
        toolkit.Classifier("spots", precision=item).compute_embeddings("spots/test") for item in ("fp32", "int8")
    )
    (check,) = read_model(get_export_path("int8")).card.gates
    assert check.embedding_similarity == pytest.approx(embedding_check.compute_mean_similarity(fp32, int8), abs=0.002)
    assert f"{check.embedding_similarity:.3f}" in spots_workflow[1].out
    monkeypatch.setattr(embedding_check, "MIN_EMBEDDING_SIMILARITY", 1.0)
    options = ("--extra-outputs", "embedding", "--dataset", "spots", "--precision", "int8")
    assert "cosine similarity of" in get_cli_error("export", "plain.onnx", *options)


def test_predict_command_rejects_and_draws():
    write_image(Path("more/0.jpg"), create_smooth_image(0, (40, 70)))
    paths = ("spots/test/blue/0.png", "unrelated/0.png", "more")
    options = ("--reject-unknown", "--heatmaps", "maps", "--csv", "out.csv")
    predictions = run_cli("predict", *paths, *options, "--json", "-").json["predictions"]
    assert [item["unknown"] for item in predictions] == [item["ood_score"] > 0 for item in predictions]
    assert predictions[1]["label"] == "unknown"
    assert Path("out.csv").read_text(encoding="utf-8-sig").startswith("path,label,probability,rank,ood_score")
    assert {path.name: Image.open(path).size for path in Path("maps").iterdir()} == {
        "spots_test_blue_0.heatmap.png": (32, 32),
        "unrelated_0.heatmap.png": (32, 32),
        "more_0.heatmap.png": (70, 40),
    }
    assert "0.png  unknown (" in run_cli("predict", "unrelated/0.png", *options).out
    assert Path("maps/0.heatmap.png").is_file()
    assert "is a file" in get_cli_error("predict", "more", "--heatmaps", "out.csv")


@pytest.mark.parametrize("model", ["spots", "plain.onnx"])
def test_missing_output_error_names_command_that_adds_it(model):
    if model == "spots":
        shutil.copy("plain.onnx", get_export_path())
        get_export_path("int8").unlink()
    with pytest.raises(toolkit.ToolkitError, match="--extra-outputs embedding"):
        toolkit.Classifier(model).compute_embeddings("unrelated")
    assert "--extra-outputs heatmap" in get_cli_error("predict", "unrelated", "--model", model, "--heatmaps", "maps")
    message = get_cli_error("predict", "unrelated", "--model", model, "--reject-unknown")
    command = message.split("run: toolkit ")[1].replace("DATA", "spots").replace("FILE", "new.onnx")
    run_cli(*shlex.split(command), "--precision", "fp32")
    run_cli("predict", "unrelated", "--model", model.replace("plain", "new"), "--reject-unknown")


def test_file_alone_is_converted_and_served_without_torch():
    shutil.move(get_export_path(), "alone.onnx")
    shutil.rmtree("trained")
    script = """if True:
        import sys, toolkit
        report = toolkit.export("alone.onnx", dataset="spots", precision="fp16")
        classifier = toolkit.Classifier(report, provider="cpu")
        assert classifier.predict("unrelated/0.png", reject_unknown=True)[0].unknown
        assert classifier.compute_heatmaps("spots/test/red/1.png")[0].max() == 1
        assert classifier.compute_embeddings("unrelated").shape == (20, 100)
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_outputs_are_added_to_int8_file():
    shutil.copy(get_export_path("int8"), "source.onnx")
    report = toolkit.export("source.onnx", extra_outputs="heatmap", dataset="spots", output="again.onnx")
    assert [(file.precision, len(file.extra_outputs)) for file in report.written] == [("int8", 3)]
    assert len(onnx.load("again.onnx").graph.node) == len(onnx.load("source.onnx").graph.node)


def test_options_combine_with_preprocessing():
    options = {"dataset": "spots", "min_recall": "red=0.85", "precision": "fp32"}
    toolkit.export(get_export_path(), output="shifted.onnx", **options)
    toolkit.export(get_export_path(), output="pixels.onnx", with_preprocessing=True, **options)
    assert list_output_names("pixels.onnx") == ["probabilities", *ALL_OUTPUTS.split(",")]
    image, _ = create_spot_image(np.random.default_rng(0), "green", (64, 64), 20)
    expected, actual = (toolkit.Classifier(path) for path in ("shifted.onnx", "pixels.onnx"))
    assert actual.predict(image)[0].probability == pytest.approx(expected.predict(image)[0].probability, abs=0.03)
    np.testing.assert_allclose(actual.compute_embeddings(image), expected.compute_embeddings(image), atol=0.1)
    np.testing.assert_allclose(actual.compute_heatmaps(image), expected.compute_heatmaps(image), atol=0.1)


def test_tune_refuses_a_file_with_a_required_recall():
    toolkit.export(get_export_path(), dataset="spots", min_recall="red=0.85", precision="fp32", output="shifted.onnx")
    assert "has a required recall" in get_cli_error("tune", "shifted.onnx", "--dataset", "spots")


def measure_recall(path, split):
    return np.mean([item.label == "red" for item in toolkit.Classifier(path).predict(f"spots/{split}/red")])


def test_required_recall_holds_in_every_file_and_shows_its_cost():
    options = ("--min-recall", "red=85%", "--dataset", "spots")
    output = run_cli("export", "plain.onnx", *options, "--precision", "fp32,int8", "-o", "safe.onnx").out
    assert measure_recall("plain.onnx", "val") == 0.8
    for path in ("safe.onnx", "safe.int8.onnx"):
        shift = read_model(Path(path)).card.recall_shift
        before, after = shift.test
        assert measure_recall(path, "val") == shift.validation[1].recall >= 38 / 40  # the fewest that support 85%
        assert measure_recall(path, "test") == after.recall > before.recall
        assert after.precision < before.precision
        assert re.search(rf"test +after +60 +{after.recall:.1%} .* {after.precision:.1%}", output)
    feed = {"image": np.random.default_rng(0).random((2, 3, 32, 32), np.float32)}
    plain_logits, shifted_logits = (open_session(path).run(None, feed)[0] for path in ("plain.onnx", "safe.onnx"))
    expected = [0, 0, read_model(Path("safe.onnx")).card.recall_shift.shift]
    np.testing.assert_allclose(shifted_logits - plain_logits, [expected] * 2, atol=1e-4)

    # A new requirement replaces the earlier shift, and makes the other precision's file stale.
    shutil.move("safe.onnx", "earlier.onnx")
    options = ("--min-recall", "red=0.5", "--dataset", "spots", "--precision", "fp32")
    assert "logit is unchanged" in run_cli("export", "earlier.onnx", *options, "-o", "safe.onnx").out
    np.testing.assert_allclose(open_session("safe.onnx").run(None, feed)[0], plain_logits, atol=1e-5)
    assert not Path("safe.int8.onnx").exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--dataset spots --min-recall red=0.95 -o x.onnx", "at least 59, even if none is missed, and there are 40"),
        ("--dataset spots --min-recall pink=0.5 -o x.onnx", "classes are blue, green, red"),
        ("--dataset spots --min-recall red=0.5", "needs -o FILE"),
        ("--min-recall red=1 -o x.onnx", "100%"),
        ("--min-recall red=nan -o x.onnx", "above 0"),
        ("--min-recall 0.9 -o x.onnx", "defective=0.95"),
        ("--min-recall red=0.5 -o x.onnx", "--dataset"),
        ("--extra-outputs ood_score -o x.onnx", "--dataset"),
        ("--extra-outputs saliency -o x.onnx", "embedding, ood_score, heatmap"),
    ],
)
def test_invalid_request_writes_nothing(options, expected):
    assert expected in get_cli_error("export", "plain.onnx", *options.split())
    assert [path.name for path in Path().glob("*.onnx")] == ["plain.onnx"]


def test_required_recall_does_not_replace_run_export():
    assert "cannot replace" in get_cli_error("export", "--min-recall", "red=0.5", "-o", get_export_path())


def test_bench_scores_unknown_images():
    options = ("--ood-dataset", "unrelated", "--provider", "cpu", *QUICK_TIMING_OPTIONS)
    output = run_cli("bench", *options, "--json", "bench.json", "--csv", "bench.csv").out
    assert "AUROC" in output
    assert "ood_auroc" in Path("bench.csv").read_text(encoding="utf-8")
    (row,) = toolkit.benchmark("spots", precisions="int8", providers="cpu", ood_dataset="unrelated", seconds=0.02)
    predictions = toolkit.Classifier("spots", precision="int8").predict("spots/test", reject_unknown=True)
    assert (row.ood_images, row.ood_rejected, row.ood_auroc) == (20, 1, pytest.approx(1, abs=0.01))
    assert row.known_rejected == pytest.approx(np.mean([item.unknown for item in predictions]))
    assert "--extra-outputs ood_score" in get_cli_error("bench", "plain.onnx", "--dataset", "spots", *options)
    assert "no images" in get_cli_error("bench", "--ood-dataset", "trained")


def test_mistakes_lists_nearest_training_images_of_wrong_label():
    mistakes = {Path(item.path).name: item for item in toolkit.mistakes("spots", split="all")}
    neighbors = mistakes[MISLABELLED_PATH.name].neighbors
    assert [(item.label, Path(item.path).parts[-3]) for item in neighbors] == [("red", "train")] * 3
    output = run_cli("mistakes", "--split", "all", "--top", 50, "--csv", "wrong.csv").out
    assert "Nearest training images" in output
    assert neighbors[0].path in Path("wrong.csv").read_text(encoding="utf-8")
    without_output = {Path(item.path).name: item for item in toolkit.mistakes("plain.onnx", split="all")}
    assert [item.path for item in without_output[MISLABELLED_PATH.name].neighbors] == [item.path for item in neighbors]


def test_report_shows_heatmap_beside_each_mistake():
    def list_pictures():
        page = toolkit.report("spots", images=True).path.read_text(encoding="utf-8")
        encoded_images = re.findall(r"data:image/jpeg;base64,([^\"]+)", page)
        return [np.asarray(Image.open(io.BytesIO(base64.b64decode(item)))) for item in encoded_images]

    pictures = list_pictures()
    assert len(pictures) == 2 * len(toolkit.mistakes("spots")) >= 24
    for thumbnail, heatmap in zip(pictures[::2], pictures[1::2], strict=True):
        is_object = np.ptp(thumbnail, axis=2) > 60
        color = np.ptp(heatmap, axis=2)
        assert color[is_object].mean() > 2 * color[~is_object].mean()
    shutil.copy("plain.onnx", get_export_path())  # a file without the output gets the same maps
    np.testing.assert_array_equal(list_pictures(), pictures)
