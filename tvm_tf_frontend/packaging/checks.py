"""Which models run with neither TVM nor TensorFlow."""

from ..errors import UnsupportedError
from ..runtime.library import NEEDS_NATIVE, Manifest


def require_standalone(manifest: Manifest, product: str) -> None:
    if manifest.interface.host:
        raise UnsupportedError(
            f"A {product} is for a model that runs without TensorFlow, and this one leaves nodes to it. "
            "Compile it without --fallback and --host-ops, cutting those off with --inputs and --outputs."
        )
    if not manifest.is_native:
        raise UnsupportedError(f"A {product} {NEEDS_NATIVE}.")
