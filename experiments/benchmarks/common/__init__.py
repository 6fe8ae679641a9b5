"""Timing, inputs, peer models and result files that the experiments share."""
