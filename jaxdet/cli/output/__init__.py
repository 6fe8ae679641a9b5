"""Console and file output."""
