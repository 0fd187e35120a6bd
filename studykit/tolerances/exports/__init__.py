"""Export tolerances to the files that users' tests read: one module per consumer, in that consumer's formula."""
