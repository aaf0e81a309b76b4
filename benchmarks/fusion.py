"""The size and one-thread latency of a re-parameterizable network's file, as export writes it and without fusion.

The weights are random, which affects neither.
"""

from common import measure_interleaved_latencies, parse_arguments, report_results

from toolkit import export_model, files
from toolkit.exporting.network import build_verified_graph
from toolkit.exporting.random_weights import reinitialize_degenerate_weights
from toolkit.exporting.reference import ReferenceModel
from toolkit.exporting.writing import serialize_with_card
from toolkit.models.loading import build_module
from toolkit.runtime.model import read_model
from toolkit.runtime.runner import Runner


def main():
    args = parse_arguments(__doc__, arch="mobileone_s0", input_size=224, seconds=2.0)
    shape = (args.input_size, args.input_size)
    paths = {name: args.work / f"{args.arch}-{args.input_size}.{name}.onnx" for name in ("unfused", "fused")}
    network = build_module(f"timm:{args.arch}", "random")
    reference = ReferenceModel(network, 3)
    if not paths["unfused"].exists():
        args.work.mkdir(parents=True, exist_ok=True)
        reinitialize_degenerate_weights(network, 3, shape)
        export_model(network.eval(), paths["fused"], args.input_size, normalize="none")
        card = read_model(paths["fused"]).card
        files.write_bytes(paths["unfused"], serialize_with_card(build_verified_graph(reference, card).model, card))
    inputs = [reference.generate_images((1, *shape)).numpy()]
    calls = {name: (Runner(read_model(path), threads=1).get_call(1, shape), inputs) for name, path in paths.items()}
    latencies = measure_interleaved_latencies(calls, args.seconds)
    rows = [
        {
            "file": name,
            "MB": path.stat().st_size / 1e6,
            "p50 ms": latencies[name],
            "speedup": latencies["unfused"] / latencies[name],
        }
        for name, path in paths.items()
    ]
    report_results(args, "fusion", rows, arch=args.arch, input_size=args.input_size)


if __name__ == "__main__":
    main()
