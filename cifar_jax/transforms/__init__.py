"""Pure, jittable functions of NHWC batches: augmentation, views and preprocessing."""
