"""Speed, memory and accuracy, against peer libraries where they exist."""
