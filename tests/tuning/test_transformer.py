from pathlib import Path

from support import create_color_image, run_cli, write_class_directories, write_onnx_file, write_timm_weights

import toolkit
from toolkit.runtime.locate import open_model
from toolkit.tuning.original_variants import is_transformer


def test_a_classifier_with_a_softmax_is_not_a_transformer():
    text = "g (float[n,3,8,8] x) => (float[n,3] y) { p = GlobalAveragePool(x) f = Flatten(p) y = Softmax(f) }"
    assert not is_transformer(open_model(write_onnx_file("m.onnx", text)))


def test_a_transformer_loses_the_blocks_that_the_task_does_not_need(use_short_search, use_fake_latencies):
    """Two of the six blocks separate colors. The variants precede the students although they are costly."""
    write_class_directories(Path("d"), {"red": 40, "green": 40, "blue": 40})
    network_options = "--arch", "timm:test_vit", "--weights", write_timm_weights("test_vit"), "--preset", "accurate"
    run_cli("train", "--dataset", "d", "--name", "vit", *network_options)
    use_fake_latencies(lambda candidate, _: 1 if "blocks" in candidate.network.name else 3)
    use_short_search(original_first_budget_fraction=0, min_student_seconds=1e6)
    outcome = run_cli("tune", "vit", "--keep-accuracy", "90%", "--provider", "cpu", "--threads", 1, "--json", "-")
    chosen = outcome.json["chosen"]
    assert (chosen["network"], outcome.json["run"], outcome.json["met_target"]) == ("original, 2 blocks", None, True)
    assert outcome.err.index("first 2 blocks") < outcome.err.index("No time is left for students")
    assert "first 5 blocks" not in outcome.err
    model = open_model(chosen["model"])
    assert model.is_verified
    assert model.card.parameters < 0.6 * sum(p.numel() for p in toolkit.load_model("vit").parameters())
    assert toolkit.Classifier(chosen["model"]).predict(create_color_image((40, 40, 220)))[0].label == "blue"
