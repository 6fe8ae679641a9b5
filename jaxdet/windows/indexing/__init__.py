"""Value numbering of window rows and columns, and the array layouts derived from it."""
