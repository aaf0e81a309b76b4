"""Typed records: the contents of runs, results and exported files, and the values passed between stages."""
