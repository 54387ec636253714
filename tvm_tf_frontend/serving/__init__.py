"""TensorFlow Serving's REST API for compiled models. It needs the `serve` extra, and not TensorFlow."""
