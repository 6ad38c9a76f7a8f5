"""Describes this machine for `opgraft doctor`. opgraft.graph.diagnosis examines the model."""
