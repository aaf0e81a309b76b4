import json

import pytest
from support import REPOSITORY_ROOT

from toolkit.errors import ToolkitError
from toolkit.files import to_json
from toolkit.records.cards import ModelCard
from toolkit.records.migrations import MIGRATIONS, from_json
from toolkit.records.results import RESULT_TYPES
from toolkit.records.runs import RunRecord, read_run
from toolkit.runtime.locate import read_export
from toolkit.training.folds import Study

FORMAT1_RUN = REPOSITORY_ROOT / "tests/format1/run"


def test_every_earlier_format_of_every_record_type_has_one_migration():
    record_types = (RunRecord, Study, ModelCard, *RESULT_TYPES.values())
    expected = {(cls.__name__, version) for cls in record_types for version in range(1, cls.format)}
    assert set(MIGRATIONS) == expected


def test_study_migration_migrates_its_runs():
    run = json.loads((FORMAT1_RUN / "run.json").read_bytes())
    study = from_json(json.dumps({"folds": 2, "limit": None, "records": [run], "format": 1}), Study, "plan.json")
    assert study.records == (read_run(FORMAT1_RUN).record,)


@pytest.mark.parametrize("text", ['{"format": 0}', '{"format": 1}', '{"format": 1, "network": [], "recipe": 3}'])
def test_document_that_cannot_be_migrated_is_reported_as_damaged(text):
    with pytest.raises(ToolkitError, match=r"run\.json is damaged"):
        from_json(text, RunRecord, "run.json")


def test_undecided_verdicts_become_inconclusive():
    result = json.loads((REPOSITORY_ROOT / "tests/format1/tune.json").read_bytes())
    result["test"]["verdict"] = "undecided"
    assert from_json(json.dumps(result), RESULT_TYPES["tune"], "tune.json").test.verdict == "inconclusive"
    card = json.loads(to_json(read_export(read_run(FORMAT1_RUN), "fp32").card)) | {"format": 1}
    card["gates"] = [result["test"]]
    assert from_json(json.dumps(card), ModelCard, "card").gates[0].verdict == "inconclusive"


@pytest.mark.parametrize("directory", [FORMAT1_RUN, REPOSITORY_ROOT / "tests/format2/trained/timm"])
def test_stored_export_is_current_and_has_no_pixel_range(directory):
    run = read_run(directory)
    model = read_export(run, "fp32")
    assert (run.record.format, model.card.format, model.is_verified) == (4, 3, True)
    assert model.preparation.pixel_range is run.record.data.pixel_range is None
