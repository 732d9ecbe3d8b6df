"""The driver behind `benches/run`."""
