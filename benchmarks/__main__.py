"""Run a benchmark and print each result as a JSON line. Benchmarks use all cores, so use an idle machine."""

import argparse
import json
import pkgutil
import tempfile
from pathlib import Path

from benchmarks.harness.context import BenchmarkContext
from configs.command_line import silence_imports
from configs.errors import exit_on_user_error

# Import paths, so that `--help` does not load TensorFlow.
BENCHMARKS = {
    "accuracy": "quality.accuracy:compare_accuracy",
    "served": "quality.serving_parity:check_serving_parity",
    "server-load": "performance.server_load:compare_servers",
    "server-endurance": "reliability.server_soak:run_soak_test",
    "latency": "performance.server_load:compare_latency_with_ials",
    "every-model": "performance.model_costs:measure_model_costs",
    "start-up": "performance.model_costs:measure_startup",
    "kills": "reliability.fault_injection:inject_kills",
    "full-disk": "reliability.fault_injection:inject_full_disk",
    "two-workers": "reliability.fault_injection:inject_worker_loss",
    "warm-start": "quality.warm_start:compare_warm_start",
    "amazon-book": "performance.training_speed:compare_amazon_book",
    "kgcl-epoch": "performance.training_speed:compare_kgcl_epoch",
    "stablehlo-step": "performance.compiled_step:compare_step_implementations",
    "preprocessing": "performance.preprocessing_speed:compare_with_beam_baseline",
    "preprocessing-scale": "performance.preprocessing_scale:measure_scaling",
    "preprocessing-skew": "performance.preprocessing_scale:measure_hot_keys",
    "preprocessing-dask": "performance.preprocessing_scale:compare_dask_with_local",
    "gorec-ablations": "quality.social:run_gorec_ablations",
    "ratings": "quality.social:compare_rating_errors",
    "spf-iteration": "quality.social:compare_spf_iteration",
    "all-of-epinions": "quality.social:measure_full_epinions",
    "cke-parts": "quality.knowledge:run_cke_ablations",
    "clicks": "quality.knowledge:evaluate_click_models",
    "new-items": "quality.knowledge:evaluate_new_items",
    "graph-noise": "quality.knowledge:evaluate_graph_noise",
    "knowledge-epochs": "quality.knowledge:compare_epoch_times",
    "memory": "quality.knowledge:measure_peak_memory",
    "fold-in": "quality.fold_in:evaluate_fold_in",
    "privacy": "quality.privacy:measure_recovery",
    "approximate": "performance.retrieval:measure_approximate_search",
    "gowalla-recall": "performance.retrieval:measure_gowalla_search",
    "bulk": "performance.retrieval:measure_batch_inference",
    "review-errors": "quality.reviews:compare_review_models",
    "hft-round": "quality.reviews:compare_hft_iteration",
    "million-reviews": "quality.reviews:measure_hft_scaling",
    "training-scale": "performance.large_graphs:measure_training_scale",
    "sampled-recall": "performance.large_graphs:compare_sampled_recall",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("--data", type=Path, default=Path("data"), help="has a directory for each public dataset")
    parser.add_argument("--splits", type=Path, default=Path("splits"), help="has a directory for each fixed split")
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="installation directory of the peers")
    parser.add_argument("--sets", default="ml-100k,lastfm-2k-kg", help="datasets, unless the benchmark fixes them")
    parser.add_argument("--models", default="ease,ials,kgcl", help="models, unless the benchmark fixes them")
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds to average over")
    arguments = parser.parse_args()
    with silence_imports():
        run_benchmark = pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[arguments.benchmark]}")
    with exit_on_user_error(), tempfile.TemporaryDirectory() as work_directory:
        context = BenchmarkContext(
            data_directory=arguments.data,
            splits_directory=arguments.splits,
            peers_directory=arguments.peers,
            work_directory=Path(work_directory),
            dataset_names=arguments.sets.split(","),
            model_names=arguments.models.split(","),
            seeds=range(arguments.seeds),
        )
        for result in run_benchmark(context):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
