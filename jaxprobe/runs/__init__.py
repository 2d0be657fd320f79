"""Run folders and the memory plan."""
