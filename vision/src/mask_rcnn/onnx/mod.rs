//! The whole model as an ONNX graph.
