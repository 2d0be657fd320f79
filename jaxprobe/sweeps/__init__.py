"""The sweep engine and the sweeps built on it."""
