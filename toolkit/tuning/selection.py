"""The final stage: tune the finalists' session settings and thread counts, and select the best candidate."""

import math
from collections.abc import Sequence
from dataclasses import replace

from toolkit.benchmarking.settings import compare_settings
from toolkit.records.settings import PLAIN_SETTINGS, select_fastest
from toolkit.runtime.backends.base import Backend
from toolkit.runtime.runner import Runner
from toolkit.tuning.candidate_pool import CandidatePool
from toolkit.tuning.candidates import Candidate
from toolkit.tuning.config import SearchConfig


def select_best_candidate(pool: CandidatePool) -> Candidate:
    """Adds a candidate to `pool` for each finalist and further thread count.

    A machine's speed drifts during a search, so all candidates are timed again, interleaved, before they are ranked.
    """
    baseline, objective = pool.baseline, pool.objective
    pool.measure_latencies(pool.rank_candidates())
    finalists = _list_finalists(pool)
    for finalist in finalists:
        if finalist is not baseline and not finalist.settings_results:
            _select_session_settings(pool, finalist)
    variants = [replace(finalist, threads=count) for finalist in finalists for count in pool.thread_counts[1:]]
    finalists = list(dict.fromkeys([baseline, *finalists, *variants]))
    pool.measure_latencies([*pool.candidates, *variants], finalists)
    pool.candidates += variants

    ranked = objective.rank_candidates(finalists)
    best = ranked[0] if objective.max_latency_ms else select_fastest_within_noise(ranked, pool.config)
    is_faster = best.p50 * pool.config.min_speedup <= baseline.p50
    is_more_accurate = objective.max_latency_ms and best.accuracy > baseline.accuracy
    return best if is_faster or is_more_accurate or not objective.is_met_by(baseline) else baseline


def select_fastest_within_noise(candidates: Sequence[Candidate], config: SearchConfig) -> Candidate:
    """Among `candidates` within timing noise of the fastest, prefer higher accuracy, then fewer threads."""
    fastest = min(candidates, key=lambda candidate: candidate.p50).latency
    assert fastest is not None
    noise_limit_ms = max(fastest.p50 * config.timing_noise_ratio, fastest.interval[1])
    limit_ms = min(noise_limit_ms, fastest.p50 * config.min_speedup)
    tied = [candidate for candidate in candidates if candidate.p50 <= limit_ms]
    return min(tied, key=lambda candidate: (-candidate.accuracy, candidate.threads, candidate.p50))


def _list_finalists(pool: CandidatePool) -> list[Candidate]:
    ranked = pool.rank_candidates()
    finalists = ranked[: pool.config.finalist_count]
    if pool.objective.max_latency_ms:  # more threads may bring a more accurate candidate within the limit
        finalists += sorted(pool.candidates, key=lambda candidate: -candidate.accuracy)[: pool.config.finalist_count]
    # On a GPU, launch overhead can hide the gain of fp16 until a graph is captured: add the best of each precision.
    best_on_device: dict[tuple[Backend, str], Candidate] = {}
    for candidate in ranked:
        if candidate.backend.on_device:
            best_on_device.setdefault((candidate.backend, candidate.model.precision), candidate)
    finalists += best_on_device.values()
    if pool.baseline in finalists:  # the baseline keeps its plain settings, so its variant is tuned instead
        finalists += filter(pool.is_baseline_variant, pool.candidates)
    return [finalist for finalist in dict.fromkeys(finalists) if finalist.threads == pool.thread_counts[0]]


def _select_session_settings(pool: CandidatePool, candidate: Candidate) -> None:
    """Verify and time the back end's settings. `candidate` keeps its own unless they fail or are clearly slower."""
    if len(candidate.backend.list_settings()) == 1:
        return
    runner = Runner(candidate.model, candidate.backend, candidate.threads)
    seconds = pool.config.settings_timing_seconds
    results = compare_settings([runner], *pool.load_timing_inputs(candidate), seconds, pool.progress)
    candidate.settings_results = tuple(results)
    fastest = select_fastest(results)
    current_ms = next(result.p50_ms for result in results if result.settings == candidate.settings) or math.inf
    if fastest is None:
        candidate.settings = PLAIN_SETTINGS
    elif current_ms > pool.config.min_speedup * (fastest.p50_ms or 0):
        candidate.settings = fastest.settings
