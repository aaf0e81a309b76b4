"""Data sources, layouts, decoding, near-duplicate detection, splits and the sample data set."""
