"""What every pass works with: the job, the original, candidates, the validation set, prices and budgets."""
