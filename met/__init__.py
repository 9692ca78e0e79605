"""Plan a model on an accelerator without the accelerator."""
