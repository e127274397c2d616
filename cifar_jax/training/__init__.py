"""The one training path: batches, the pmapped step, and the loop around it."""
