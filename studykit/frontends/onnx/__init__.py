"""Load ONNX models, their input and output arrays, and ONNX test-data directories as cases."""
