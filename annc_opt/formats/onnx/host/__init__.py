"""Runs and profiles a model in ONNX Runtime."""
