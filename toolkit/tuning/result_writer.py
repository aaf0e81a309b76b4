"""Store the chosen candidate as a run or a file, and convert all candidates to their stored records."""

import shutil
from dataclasses import replace
from pathlib import Path

import onnx

from toolkit import files
from toolkit.benchmarking.serving import measure_serving_latency
from toolkit.benchmarking.target import BenchTarget
from toolkit.evaluation.frontier import compute_pareto_mask
from toolkit.evaluation.images import ImageSet
from toolkit.exporting.onnx_file import create_file_card
from toolkit.exporting.writing import serialize_with_card
from toolkit.records import tune_results
from toolkit.records.runs import Run, create_unique_directory, get_runs_directory, slugify
from toolkit.records.settings import PINNED_MODES
from toolkit.records.sizes import compute_area
from toolkit.runtime.runner import create_evaluation_runner
from toolkit.training.run_lifecycle import compute_test_scores
from toolkit.tuning.candidate_pool import CandidatePool
from toolkit.tuning.candidates import Candidate


def save_candidate(
    source: Run | Path, chosen: Candidate, baseline: Candidate, test_images: ImageSet
) -> tuple[Path, str | None]:
    """Returns the file of `chosen`, and the new run's name if its network has a run record. `source` is unchanged."""
    original_path = source if isinstance(source, Path) else source.get_export_path("fp32")
    if chosen.model.path == original_path and chosen.size == baseline.size:
        return original_path, None
    stem = slugify(source.stem) if isinstance(source, Path) else source.directory.resolve().name[:150]
    output_directory = create_unique_directory(get_runs_directory(), f"{stem}-tuned", exact=False)
    network = chosen.network
    try:
        for model in network.models if network.record else [chosen.model]:
            # The measured graph, with the chosen size as its main size.
            content = serialize_with_card(
                onnx.load(model.path), create_file_card(model, chosen.size), verified=model.is_verified
            )
            files.write_bytes(output_directory / f"model.{model.precision}.onnx", content)
        if network.record:
            _save_run(output_directory, chosen, source.name, test_images)
    except BaseException:
        shutil.rmtree(output_directory, ignore_errors=True)
        raise
    return output_directory / f"model.{chosen.model.precision}.onnx", output_directory.name if network.record else None


def _save_run(run_directory: Path, chosen: Candidate, parent: str, test_images: ImageSet) -> None:
    network = chosen.network
    assert network.record is not None
    now = files.get_utc_timestamp()
    record = replace(
        network.record, state="finished", origin="tune", parent=parent, created=now, finished=now, main_size=chosen.size
    )
    target = BenchTarget(network.models[0], test_images)
    runner = create_evaluation_runner(network.models[0])
    scores = record.results  # the original's still hold, since its weights are the same
    if all(score.size != chosen.size for score in scores):
        scored = replace(record, sizes=(chosen.size,))
        scores += compute_test_scores(scored, test_images, lambda size: target.predict_classes(runner, size))
    run = Run(run_directory, replace(record, results=tuple(sorted(scores, key=lambda score: compute_area(score.size)))))
    files.write_bytes(run.weights_path, network.weights)
    run.write_history(network.history)
    run.save_record(network.seen.save_fingerprints(run))  # last, because run.json marks the directory as a run


def create_candidate_records(pool: CandidatePool, chosen: Candidate) -> dict[Candidate, tune_results.Candidate]:
    frontier_flags = compute_pareto_mask([(candidate.p50, candidate.accuracy) for candidate in pool.candidates])
    network_count = len({candidate.network for candidate in pool.candidates})
    has_latency_limit = bool(pool.objective.max_latency_ms)
    records = {}
    for candidate, is_on_frontier in zip(pool.candidates, frontier_flags, strict=True):
        model, assessment = candidate.model, candidate.assessment
        shape = replace(pool.target, model=model).get_input_shape(candidate.size)
        comparison = None if candidate.has_same_graph_and_size(pool.baseline) else assessment
        serving = None
        if pool.target.has_labels and candidate in (chosen, pool.baseline):
            seconds = pool.config.serving_timing_seconds
            serving = measure_serving_latency(candidate.create_runner(), pool.target.images, candidate.size, seconds)
        records[candidate] = tune_results.Candidate(
            network=candidate.network.name,
            precision=model.precision,
            size=candidate.size,
            height=shape[0],
            width=shape[1],
            provider=candidate.backend.name,
            threads=candidate.threads,
            pinned=model.get_dimension_overrides(model.fixed_batch_size or 1, shape)
            if candidate.settings.mode in PINNED_MODES
            else {},
            p50_ms=candidate.p50,
            p90_ms=candidate.latency.p90 if candidate.latency else None,
            validation=candidate.accuracy if assessment else None,
            agreement=assessment.agreement_rate if assessment else None,
            acceptable=pool.objective.is_met_by(candidate),
            frontier=is_on_frontier,
            fate=_describe_candidate(pool, candidate, chosen),
            loss_ruled_out=comparison.compute_accuracy_drop_bound(network_count) if comparison else None,
            epochs=candidate.network.epochs,
            settings=candidate.settings,
            settings_results=candidate.settings_results,
            drop_bound=comparison.drop_bound if comparison and not has_latency_limit else None,
            p90_bound_ms=candidate.latency.p90_bound if candidate.latency and has_latency_limit else None,
            serving=serving,
        )
    return records


def _describe_candidate(pool: CandidatePool, candidate: Candidate, chosen: Candidate) -> str:
    """Why `candidate` was or was not chosen."""
    if candidate is chosen:
        return "chosen"
    if reason := pool.objective.get_rejection_reason(candidate):
        return reason
    if pool.objective.max_latency_ms:
        return "accepted, but no more accurate"
    is_slower = candidate.p50 > chosen.p50 * pool.config.min_speedup
    return "accepted, but slower" if is_slower else "accepted, but not clearly faster"
