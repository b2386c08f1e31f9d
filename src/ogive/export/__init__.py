"""Export of an agent to one ONNX file, which runs without JAX or Ogive."""
