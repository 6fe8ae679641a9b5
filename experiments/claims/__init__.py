"""Tests of the published claims that lead from sliding windows to Faster R-CNN."""
