"""Comparing a workflow with stock: what `bench` and the editor's Compare with stock share."""
