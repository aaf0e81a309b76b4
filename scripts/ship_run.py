"""Copy finished runs into trained/reference/, without exports, fingerprints or their data's path: ship_run.py RUN..."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

from toolkit.records.runs import Run, find_run

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "trained/reference"

for name in sys.argv[1:]:
    run = find_run(name)
    run.require_finished().require_intact_weights()
    record = replace(run.record, data=run.record.data.copy_without_paths(), fingerprints_sha256=None)
    reference_run = Run(REFERENCE_DIRECTORY / f"{record.network.arch}-{record.data.name}", record).save_record(record)
    shutil.copy(run.weights_path, reference_run.weights_path)
    reference_run.write_history(run.read_history())
