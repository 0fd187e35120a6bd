"""Compare an output with the error budgets of the accepted algorithms. Diagnosis of causes is elsewhere."""
