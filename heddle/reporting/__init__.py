"""Trackers, progress and output files. Everything here takes plain records."""
