"""The extra outputs of many kinds of network, against PyTorch's own features and gradients."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from scipy.ndimage import gaussian_filter
from support import get_cli_error, run_cli, write_class_directories, write_onnx_file
from torch import nn

import toolkit
from toolkit.errors import ExportError
from toolkit.exporting.outputs import gradients
from toolkit.models.networks import Block, BuiltInNetwork
from toolkit.models.pyramid import GridOrFlatten, SpatialPyramidPool
from toolkit.records.extra_outputs import EXTRA_OUTPUTS
from toolkit.tuning.search_space import create_small_students

CHANNELS = 12
CLASS_COUNT = 3
STRIDE = 2


class Network(nn.Module):
    def __init__(self, pool, *head):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, CHANNELS, 3, STRIDE, 1), nn.ReLU())
        self.pool = pool
        self.head = nn.Sequential(*head)

    def forward(self, image):
        return self.head(self.pool(self.features(image)))


class TokenNetwork(nn.Module):
    """Attention over patches, and two heads that read one token each, as in a distilled vision transformer."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 8, 8)
        self.heads = nn.ModuleList(nn.Linear(8, CLASS_COUNT) for _ in range(2))

    def compute_tokens(self, image):
        tokens = self.patches(image).flatten(2).transpose(1, 2)
        return (tokens @ tokens.transpose(1, 2)).softmax(-1) @ tokens

    def forward(self, image):
        tokens = self.compute_tokens(image)
        return (self.heads[0](tokens[:, 0]) + self.heads[1](tokens[:, -1])) / 2


def create_mlp_network(*layers):
    hidden = nn.Conv2d(CHANNELS, 16, 1)
    return Network(nn.AdaptiveAvgPool2d(1), hidden, nn.Flatten(), *layers, nn.Linear(16, CLASS_COUNT))


def create_batch_norm():
    layer = nn.BatchNorm1d(16)
    layer.running_var.uniform_(0.01, 1)
    layer.weight.data.normal_()
    return layer


def export_with_outputs(network, names, size=16):
    toolkit.export_model(network.eval(), "plain.onnx", size, normalize="none")
    toolkit.export("plain.onnx", extra_outputs=names, output="extra.onnx")
    return ort.InferenceSession("extra.onnx", providers=["CPUExecutionProvider"])


def compute_map_weights(network, features, pool, negative_scale):
    """The weights of the last map by autograd. `pool` averages over the bins of the network's own pooling."""
    pooled = network.pool(features)
    logits = network.head(pooled)
    (gradient,) = torch.autograd.grad((logits.amax(1) - logits.mean(1)).sum(), pooled)
    return torch.autograd.grad(pool(features), features, nn.functional.leaky_relu(gradient, negative_scale))[0]


def compute_heatmap(features, weights):
    activation = (weights * (features - features.mean((2, 3), True)).relu()).sum(1).detach().numpy()
    blurred = gaussian_filter(activation, 3 / STRIDE, mode="constant", truncate=2, axes=(1, 2)).clip(0)
    return blurred / blurred.max((1, 2), keepdims=True).clip(1e-20)


def average_bins(features, levels):
    return torch.cat([nn.functional.adaptive_avg_pool2d(features, level).flatten(1) for level in levels], 1)


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: [create_batch_norm(), nn.ReLU(), nn.Dropout()],
        lambda: [create_batch_norm(), nn.Hardswish(), nn.Linear(16, 16), create_batch_norm(), nn.ReLU6()],
        lambda: [nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 16), nn.SiLU(), create_batch_norm(), nn.Tanh()],
    ],
    ids=["relu", "hardswish-relu6", "layernorm-gelu-silu-tanh"],
)
def test_outputs_of_hidden_layers_match_pytorch(create_layers):
    network = create_mlp_network(*create_layers())
    session = export_with_outputs(network, "heatmap,embedding")
    assert [output.name for output in session.get_outputs()] == ["logits", "embedding", "heatmap"]
    images = torch.rand(3, 3, 21, 30)
    logits, embedding, heatmap = session.run(None, {"image": images.numpy()})
    np.testing.assert_allclose(logits, network(images).detach(), atol=1e-4)
    np.testing.assert_allclose(embedding, network.head[:-1](network.pool(network.features(images))).detach(), atol=1e-4)
    assert heatmap.max() == 1
    features = network.features(images)
    expected = compute_heatmap(features, compute_map_weights(network, features, network.pool, 0.75))
    np.testing.assert_allclose(heatmap, expected, atol=2e-3)


@pytest.mark.parametrize("pool", [SpatialPyramidPool((3, 1, 2)), GridOrFlatten((4,))], ids=["pyramid", "flatten"])
def test_heatmap_of_grid_head_matches_pytorch(pool):
    pooled_length = CHANNELS * sum(level**2 for level in pool.levels)
    network = Network(pool, nn.Linear(pooled_length, 16), nn.ReLU(), nn.Linear(16, CLASS_COUNT))
    session = export_with_outputs(network, "heatmap", 8)
    for shape in ((8, 8), (21, 30), (5, 3)):
        images = torch.rand(2, 3, *shape)
        features = network.features(images)
        weights = compute_map_weights(network, features, partial(average_bins, levels=pool.levels), 0)
        (heatmap,) = session.run(["heatmap"], {"image": images.numpy()})
        np.testing.assert_allclose(heatmap, compute_heatmap(features, weights), atol=2e-3)


def test_weights_of_grid_head_are_propagated_to_twice_the_resolution():
    early_block, last_block = Block(CHANNELS, 8, residual=True), Block(8, CHANNELS, residual=True)
    network = Network(SpatialPyramidPool((2,)), nn.Linear(4 * CHANNELS, CLASS_COUNT))
    network.features.extend([early_block, nn.MaxPool2d(2), last_block])
    session = export_with_outputs(network, "heatmap")
    for shape in ((16, 16), (21, 30)):
        images = torch.rand(2, 3, *shape)
        early_map = network.features[:2](images)
        unpooled = early_block(early_map)
        pooled = nn.functional.max_pool2d(unpooled, 2)
        last_map = last_block(pooled)
        weights = compute_map_weights(network, last_map, partial(average_bins, levels=(2,)), 0)
        (weights,) = torch.autograd.grad(last_map, pooled, weights)
        (weights,) = torch.autograd.grad(unpooled, early_map, nn.functional.interpolate(weights, unpooled.shape[2:]))
        (heatmap,) = session.run(["heatmap"], {"image": images.numpy()})
        assert heatmap.max() == 1
        np.testing.assert_allclose(heatmap, compute_heatmap(early_map, weights.relu()), atol=2e-3)


def test_heatmap_is_the_same_on_openvino():
    pytest.importorskip("openvino")
    network = Network(SpatialPyramidPool((2,)), nn.Linear(4 * 64, CLASS_COUNT))
    network.features.extend([Block(CHANNELS, 64, residual=True), nn.MaxPool2d(2), Block(64, 64, residual=True)])
    export_with_outputs(network, "heatmap", 40)
    image = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    expected, actual = (
        toolkit.Classifier("extra.onnx", provider=provider).compute_heatmaps(image)[0]
        for provider in ("cpu", "openvino")
    )
    assert expected.max() == 1
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("int8_scheme", ["asymmetric", "symmetric"])
def test_int8_student_has_outputs_of_fp32_student(int8_scheme):
    spec = create_small_students(32)[2]  # it flattens its feature map at this size, and pools it at others
    network = BuiltInNetwork(replace(spec, outputs=3))
    directory = write_class_directories(Path("colors"), {"0": 40, "1": 40, "2": 40}, shapes=[(32, 32)])
    arrays = np.stack([Image.open(path) for path in sorted(directory.glob("*/*.png"))[::5]])
    images = torch.from_numpy(arrays).permute(0, 3, 1, 2) / 255
    optimizer = torch.optim.Adam(network.parameters())
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), torch.arange(24) // 8).backward()
        optimizer.step()
    toolkit.export_model(network, "plain.onnx", 32, normalize="none")
    options = {"dataset": "colors", "precision": "fp32,int8", "int8_scheme": int8_scheme}
    report = toolkit.export("plain.onnx", extra_outputs=EXTRA_OUTPUTS, output="extra.onnx", **options)
    assert report.left_out == {}
    image = arrays[0].copy()
    image[:16, :16] = arrays[-1, :16, :16]
    fp32, int8 = (toolkit.Classifier(file.path) for file in report.written)
    for size in (32, 44):
        (expected,), (actual,) = (classifier.compute_heatmaps(image, size) for classifier in (fp32, int8))
        assert np.corrcoef(expected.ravel(), actual.ravel())[0, 1] > 0.95
    assert int8.predict(image, reject_unknown=True)[0].unknown


def test_transformer_has_embedding_and_ood_score_but_no_heatmap():
    network = TokenNetwork()
    session = export_with_outputs(network, "embedding")
    images = torch.rand(2, 3, 24, 32)
    expected = network.compute_tokens(images)[:, [0, -1]].flatten(1).detach()
    np.testing.assert_allclose(session.run(["embedding"], {"image": images.numpy()})[0], expected, atol=1e-5)

    write_class_directories(Path("colors"), {"0": 40, "1": 40, "2": 40})
    run_cli("export", "extra.onnx", "--extra-outputs", "ood_score", "--dataset", "colors", "--precision", "fp32")
    classifier = toolkit.Classifier("extra.fp32.onnx")
    assert classifier.extra_outputs == ("embedding", "ood_score")
    assert classifier.predict(np.zeros((24, 24, 3), np.uint8), reject_unknown=True)[0].unknown

    assert "branches" in get_cli_error("export", "plain.onnx", "--extra-outputs", "heatmap", "-o", "heatmap.onnx")
    assert not Path("heatmap.onnx").exists()


def test_incorrect_gradient_rule_fails_verification(monkeypatch):
    monkeypatch.setitem(gradients.GRADIENT_RULES, "Relu", gradients.GRADIENT_RULES["Identity"])
    with pytest.raises(toolkit.ToolkitError, match="finite differences"):
        export_with_outputs(create_mlp_network(nn.ReLU()), "heatmap")
    assert not Path("extra.onnx").exists()


def write_foreign_file(body, shape="[N, 3]"):
    return write_onnx_file(
        "foreign.onnx",
        f"""net (float[N, 3, 8, 8] x) => (float{shape} scores)
        <float[3, 3] weight = {{9, 0, 0, 0, 9, 0, 0, 0, 9}}, float[3, 1] column = {{1, 2, 3}}, int64[1] last = {{2}},
         int64[2] sides = {{2, 3}}, int64[2] nhwc_sides = {{1, 2}}, int64[3] token_shape = {{0, 3, 64}}>
        {{ {body} }}""",
    )


@pytest.mark.parametrize(
    ("body", "shape", "reason"),
    [
        ("p = ReduceMean<keepdims=0>(x, sides) h = Softplus(p) scores = MatMul(h, weight)", "[N, 3]", "Softplus"),
        (
            "t = Reshape(x, token_shape) u = Relu(t) p = ReduceMax<keepdims=0>(u, last) scores = MatMul(p, weight)",
            "[N, 3]",
            "tokens",
        ),
        ("p = ReduceMean<keepdims=0>(x, sides) z = MatMul(p, weight) scores = Sigmoid(z)", "[N, 3]", "neither logits"),
        ("p = ReduceMean<keepdims=0>(x, sides) scores = MatMul(p, column)", "[N, 1]", "one logit"),
    ],
)
def test_unsupported_head_is_refused_with_reason(body, shape, reason):
    with pytest.raises(ExportError, match=reason):
        toolkit.export(write_foreign_file(body, shape), extra_outputs="heatmap", output="extra.onnx")


def test_channels_last_file_with_softmax_gets_heatmap_and_required_recall():
    path = write_foreign_file(
        "t = Transpose<perm=[0, 2, 3, 1]>(x) f = Relu(t) p = ReduceMean<keepdims=0>(f, nhwc_sides) "
        "z = MatMul(p, weight) scores = Softmax(z)"
    )
    model = onnx.load(path)
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = "heatmap"  # the name of the new output
    onnx.save(model, path)
    write_class_directories(Path("colors"), {"red": 50, "green": 50, "blue": 50})
    options = {"classes": "green,red,blue", "dataset": "colors", "normalize": "none", "precision": "fp32"}
    report = toolkit.export(path, extra_outputs="heatmap", min_recall={"red": 0.5}, output="extra.onnx", **options)
    shift = report.written[0].recall_shift
    assert [scores.recall for scores in shift.validation] == [0, pytest.approx(1, abs=0.3)]

    image = np.zeros((1, 3, 8, 8), np.float32)
    image[0, 1, 2, 5] = 1
    (before,) = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": image})
    after, heatmap = ort.InferenceSession("extra.onnx", providers=["CPUExecutionProvider"]).run(None, {"x": image})
    assert after.sum() == pytest.approx(1)
    assert np.log(after[0, 1] / after[0, 0]) - np.log(before[0, 1] / before[0, 0]) == pytest.approx(shift.shift, 1e-3)
    np.testing.assert_array_equal(heatmap == 1, image[:, 1])
