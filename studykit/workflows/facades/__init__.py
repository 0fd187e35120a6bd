"""The public `Results` and `Tolerances` classes, which connect stored data to reporting and to the workflows."""
