"""The accuracy and speed of `tl.diff_models` on pretrained models with planted faults."""
