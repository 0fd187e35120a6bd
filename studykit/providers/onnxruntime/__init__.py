"""The providers that run on onnxruntime: built-in, plugin and browser execution providers."""
