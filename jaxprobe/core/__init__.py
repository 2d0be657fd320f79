"""The vocabulary: array inputs, sites, edits, captures, outputs and metrics."""
