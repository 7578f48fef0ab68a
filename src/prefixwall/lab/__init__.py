"""Measurement: the demo, traces, replay and benchmarks."""
