"""Stages from which the detection methods are composed."""
