"""Model evaluation: outputs over a split, metrics, confidence intervals and latency."""
