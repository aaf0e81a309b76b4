from dataclasses import replace
from functools import partial

import pytest

from toolkit.evaluation.timing import MIN_SAMPLES_BY_PERCENTILE, summarize_latency
from toolkit.tuning import tuner
from toolkit.tuning.candidate_pool import CandidatePool
from toolkit.tuning.config import DEFAULT_CONFIG


@pytest.fixture
def use_short_search(monkeypatch):
    """A function that passes a configuration to the `tune` command, and returns it.

    By default there are two small students with one short round each, so the search ends before its budget does.
    """

    def use_config(**changes):
        defaults = {
            "small_layouts": DEFAULT_CONFIG.small_layouts[:3:2],
            "max_base_images": 3000,
            "max_total_epoch_multiplier": 1,
        }
        config = replace(DEFAULT_CONFIG, **defaults | changes)
        monkeypatch.setattr(tuner, "tune", partial(tuner.tune, config=config))
        return config

    return use_config


@pytest.fixture
def use_fake_latencies(monkeypatch):
    """A function that replaces timing by `get_ms(candidate, all candidates of that measurement)`."""

    def use_latencies(get_ms):
        def measure_latencies(pool, candidates, finalists=()):
            for candidate in candidates:
                candidate.latency = summarize_latency([[get_ms(candidate, candidates)]] * MIN_SAMPLES_BY_PERCENTILE[90])

        monkeypatch.setattr(CandidatePool, "measure_latencies", measure_latencies)

    return use_latencies
