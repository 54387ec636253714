"""A model as a wheel: its library, and a copy of this package's loader."""

import base64
import hashlib
import keyword
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from .. import errors
from ..errors import UsageError
from ..runtime.files import atomic_writer
from ..runtime.interface import Interface
from ..runtime.library import Library
from .checks import require_standalone

DEFAULT_VERSION = "1.0"
# It is not an identifier, or Python would take the file for an extension module.
_LIBRARY = "compiled-model.so"
# What a wheel of the same name would replace or hide.
_TAKEN = {"numpy", "ml_dtypes", "tvm_tf_frontend", "tvm", "tvm_ffi", "tensorflow", "pip"}
# manylinux2014's, which is the first for both architectures.
_OLDEST_GLIBC = 17

_INIT = f'''"""A model compiled by tvm-tf. `load()` gives it, and its `inputs` and `outputs` describe it."""

import os

from .errors import Error, LoadError, RunError, UsageError
from .runtime import model as _model
from .runtime.model import Model

__all__ = ["LIBRARY", "Error", "LoadError", "Model", "RunError", "UsageError", "load"]

# The file of the code and the weights. It also exports the C API.
LIBRARY = os.path.join(os.path.dirname(__file__), "{_LIBRARY}")


def load(*, threads: int | None = None, memory_limit: int | None = None, device: int = 0) -> Model:
    """Each call gives a model with state of its own."""
    return _model.load(LIBRARY, threads=threads, memory_limit=memory_limit, device=device)
'''


def check_name(name: str, version: str) -> None:
    """The name is both the package's and the distribution's."""
    if not re.fullmatch(r"[A-Za-z](\w{0,98}[A-Za-z0-9])?", name, re.ASCII) or keyword.iskeyword(name):
        raise UsageError(
            f"{name!r} cannot name a wheel. Use up to 100 ASCII letters, digits and underscores that begin "
            "with a letter, do not end with an underscore and are not a keyword of Python, as in my_model."
        )
    if name in sys.stdlib_module_names or _normalised(name) in _TAKEN:
        raise UsageError(f"{name!r} cannot name a wheel: another package has that name.")
    if not re.fullmatch(r"(0|[1-9][0-9]{0,13})(\.(0|[1-9][0-9]{0,13})){0,3}", version):
        raise UsageError(f"{version!r} cannot be a wheel's version. Use numbers and dots, as in 1.2.0.")


def write_wheel(library: Library, folder: Path, name: str, version: str = DEFAULT_VERSION) -> Path:
    """The same library always gives the same bytes."""
    check_name(name, version)
    require_standalone(library.manifest, "wheel")
    release, tag = f"{_normalised(name)}-{version}", f"py3-none-{_platform(library)}"
    texts = {
        f"{name}/__init__.py": _INIT.encode(),
        f"{name}/py.typed": b"",
        **{f"{name}/{file}": content for file, content in _loader()},
        f"{release}.dist-info/METADATA": _metadata(name, version, library.manifest.interface),
        f"{release}.dist-info/WHEEL": _lines(
            "Wheel-Version: 1.0", "Generator: tvm-tf", "Root-Is-Purelib: false", f"Tag: {tag}"
        ),
    }
    path, record = folder / f"{release}-{tag}.whl", f"{release}.dist-info/RECORD"
    with atomic_writer(path) as file, ZipFile(file, "w") as archive:
        # Weights hardly compress.
        rows = [_add(archive, f"{name}/{_LIBRARY}", [*library.chunks()], ZIP_STORED)]
        rows += [_add(archive, member, [content]) for member, content in texts.items()]
        _add(archive, record, [_lines(*rows, f"{record},,")])
    return path


def _normalised(name: str) -> str:
    return re.sub("_+", "_", name).lower()


def _platform(library: Library) -> str:
    """By the newest version of glibc's symbols that the code needs."""
    minors = [int(minor) for minor in re.findall(rb"\0GLIBC_2\.([0-9]+)", library.code)]
    system = f"manylinux_2_{max(_OLDEST_GLIBC, *minors)}" if minors else "linux"
    return f"{system}_{re.sub('[^a-z0-9]', '_', library.manifest.machine.architecture)}"


def _loader() -> Iterator[tuple[str, bytes]]:
    """The files that load a native model. Their imports are relative, so they work in any package."""
    root = Path(errors.__file__).parent
    paths = [root / "errors.py", *root.glob("runtime/*.py"), *root.glob("runtime/native/*.py")]
    for path in sorted(set(paths) - {root / "runtime/host.py"}):
        yield path.relative_to(root).as_posix(), path.read_bytes()


def _metadata(name: str, version: str, interface: Interface) -> bytes:
    specs = [*interface.state, *(x for s in interface.all_signatures() for x in (*s.inputs, *s.outputs))]
    return _lines(
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        "Summary: A model compiled by tvm-tf",
        "Requires-Python: >=3.11",
        "Requires-Dist: numpy>=2.2.5",
        *["Requires-Dist: ml_dtypes"] * any(spec.dtype == "bfloat16" for spec in specs),
    )


def _lines(*lines: str) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _add(
    archive: ZipFile, name: str, chunks: Sequence[bytes | memoryview], compression: int = ZIP_DEFLATED
) -> str:
    """Returns the file's row in RECORD."""
    member, digest = ZipInfo(name), hashlib.sha256()
    member.compress_type, member.external_attr = compression, (stat.S_IFREG | 0o644) << 16
    member.file_size = sum(map(len, chunks))  # By this, zipfile decides whether the file needs ZIP64.
    with archive.open(member, "w") as file:
        for chunk in chunks:
            file.write(chunk)
            digest.update(chunk)
    return (
        f"{name},sha256={base64.urlsafe_b64encode(digest.digest()).decode().rstrip('=')},{member.file_size}"
    )
