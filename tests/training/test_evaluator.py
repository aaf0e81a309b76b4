from dataclasses import replace

import numpy as np
import pytest
import torch
from support import build_trainer, create_context, plan_run, write_class_directories

from toolkit.data.dataset import TRAIN
from toolkit.data.resize import scale_to_unit_range
from toolkit.evaluation.images import ImageSet
from toolkit.training.evaluator import Evaluator


@pytest.mark.parametrize("max_batch_pixels", [0, 150_000, 1 << 30])
@pytest.mark.parametrize("cached", [False, True])
@torch.no_grad()
def test_logits_are_in_image_order_for_any_batch_size(tmp_path, monkeypatch, max_batch_pixels, cached):
    write_class_directories(tmp_path / "data", {"red": 30, "blue": 30}, ((30, 40), (40, 30), (30, 40)))
    record, splits = plan_run("thin", "data")
    record = replace(record, preparation=replace(record.preparation, aspects=(3 / 4, 4 / 3)))
    network = build_trainer(record, splits).network.eval()
    images = ImageSet.from_split(splits, TRAIN)
    expected = images.evaluate(
        lambda batch: network(torch.from_numpy(scale_to_unit_range(batch))).numpy(), record.preparation, 128
    )
    evaluator = Evaluator(network, record.preparation, create_context())
    monkeypatch.setattr(evaluator, "_get_batch_pixels", lambda shape: max_batch_pixels)  # as on GPUs of several sizes
    if cached:
        evaluator.cache_batches(images, 128)
    np.testing.assert_allclose(evaluator.compute_logits(images, 128), expected, atol=1e-4)
