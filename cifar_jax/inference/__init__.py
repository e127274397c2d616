"""From a run folder to probabilities, scores and exported files."""
