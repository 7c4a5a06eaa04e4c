"""The operators of the domain `com.microsoft`, which ONNX Runtime's tools write."""
