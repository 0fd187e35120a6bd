"""Results: the summary statistics of each measurement, their storage in a directory, and the result table."""
