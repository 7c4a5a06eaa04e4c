"""Telling what a failed download or a checkout left in the place of a file."""

import codecs
import re

START = 512  # the bytes that are looked at

_POINTERS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer; fetch the real file with `git annex get`",
}
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive; unpack it, or if it is PyTorch's or Keras's, export the model to ONNX",
    b"\x1f\x8b\x08": "compressed with gzip; unpack it first",
    b"\xfd7zXZ\0": "compressed with xz; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"\x89HDF\r\n": "an HDF5 file; export the model to ONNX",
    b"\x93NUMPY": "a NumPy array, not a model",
}
# Compiled on first use, since a good file needs none of them
_MARKUP = r"(?i)<(!doctype|!--|\?xml|(html|head|body|meta|title|script|error|div|h1|p)\b)"
_MESSAGE = r'[A-Za-z]{3}[:,.]? [A-Za-z]{2}|^[\[{]\s*"\w+"\s*:|^\d{3}:? [A-Z][a-z]{2}'
_CONTROL = r"[\x00-\x08\x0e-\x1f\x7f]"


def as_text(start: bytes) -> str:
    """Return the start of a file as text, or "" if it is binary. The last character may be cut."""
    encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = start.decode(encoding, "replace").strip()
    return "" if re.search(_CONTROL, text) else text


def placeholder(start: bytes) -> str | None:
    """Say what a file that starts so is, if it is a pointer or a web page."""
    if re.match(_MARKUP, as_text(start)):
        return "a web page, probably saved in place of a download"
    return next((kind for magic, kind in _POINTERS.items() if start.startswith(magic)), None)


def message(start: bytes) -> str | None:
    """Say what a file that starts so is, if it reads as words or JSON. Servers send errors as either."""
    text = as_text(start)
    if "\ufffd" in text[:-1] or not re.search(_MESSAGE, text):
        return None
    return f"text, perhaps an error saved in place of a download: {' '.join(text.split())[:60]!r}"


def archive(start: bytes) -> str | None:
    """Say what a file that starts so is, if it is an archive or a container of another library's."""
    return next((kind for magic, kind in _ARCHIVES.items() if start.startswith(magic)), None)
