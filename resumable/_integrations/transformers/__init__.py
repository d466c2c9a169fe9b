"""The plug-in for the Hugging Face Trainer. `session` ties the other modules to one call of `train`."""
