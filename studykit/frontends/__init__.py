"""Convert a user's model files, arrays, op calls and numpy functions to cases."""
