"""Metrics: what a model scores on a data set."""
