"""One module for each system, with `train(job, after_round)`, which returns the final loss."""
