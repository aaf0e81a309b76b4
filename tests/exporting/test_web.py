import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import REPOSITORY_ROOT, run_cli

from toolkit.data.sources import open_dataset
from toolkit.runtime.locate import open_model
from toolkit.runtime.runner import Runner


@pytest.mark.system
@pytest.mark.parametrize("arch", ["spp", "residual25"])
def test_web_and_oldest_runtimes_match_native_logits(arch):
    run_cli("train", "--arch", arch, "--limit", 1000, "--epochs", 3, "--name", "run")
    run_cli("export", "--precision", "fp32,int8,fp16")
    store = open_dataset("sample").images
    for precision, tolerance in (("fp32", 1e-4), ("int8", 0.05), ("fp16", 0.01)):
        model = open_model("run", precision)
        batches = [
            store.load_batch(np.arange(16), model.preparation, shape, shape) for shape in ((28, 28), (41, 37), (56, 56))
        ]
        inputs = [
            {"pixels": model.create_input_tensor(batch).ravel().tolist(), "shape": batch.shape} for batch in batches
        ]
        Path("inputs.json").write_text(json.dumps(inputs), encoding="utf-8")
        for runtime in ("onnxruntime-web", "onnxruntime-node"):
            command = ["node", REPOSITORY_ROOT / "tests/web/run.mjs", runtime, model.path, "inputs.json"]
            process = subprocess.run(command, capture_output=True, check=True)
            for batch, actual in zip(batches, json.loads(process.stdout), strict=True):
                expected = Runner(model).compute_scores(batch)
                error = np.abs(np.reshape(actual, expected.shape) - expected).max()
                assert error <= tolerance * np.abs(expected).max(), (runtime, precision)
