"""The layout of XLA's call frame, and the check that the installed jaxlib has it."""

import ctypes
import functools
import pathlib
import re
from typing import Any

import jax

# Byte offsets in the structs of xla/ffi/api/c_api.h.
FRAME_EXTENSION, FRAME_API, FRAME_OPERANDS, FRAME_RESULTS = 8, 16, 72, 112
BUFFER_DATA, BUFFER_RANK, BUFFER_DIMS = 24, 32, 40
EXTENSION_TYPE, EXTENSION_METADATA = 8, 24
METADATA_VERSION_SIZE, METADATA_MAJOR, METADATA_MINOR, METADATA_TRAITS = 8, 24, 28, 32
API_CREATE_ERROR = 48
VERSION_SIZE = 24
METADATA_REQUEST, ERROR_INTERNAL = 1, 13

# What each path must be: its offset and its size.
_FIELDS = {
    "CallFrame.extension_start": (FRAME_EXTENSION, 8),
    "CallFrame.api": (FRAME_API, 8),
    "CallFrame.args.args": (FRAME_OPERANDS, 8),
    "CallFrame.rets.rets": (FRAME_RESULTS, 8),
    "Buffer.data": (BUFFER_DATA, 8),
    "Buffer.rank": (BUFFER_RANK, 8),
    "Buffer.dims": (BUFFER_DIMS, 8),
    "Metadata_Extension.extension_base.type": (EXTENSION_TYPE, 4),
    "Metadata_Extension.metadata": (EXTENSION_METADATA, 8),
    "Metadata.api_version": (METADATA_VERSION_SIZE, VERSION_SIZE),
    "Metadata.api_version.major_version": (METADATA_MAJOR, 4),
    "Metadata.api_version.minor_version": (METADATA_MINOR, 4),
    "Metadata.traits": (METADATA_TRAITS, 4),
    "Api.XLA_FFI_Error_Create": (API_CREATE_ERROR, 8),
    "Error_Create_Args.message": (16, 8),
    "Error_Create_Args.errc": (24, 4),
}
_FACTS = (
    rf"XLA_FFI_Extension_Metadata = {METADATA_REQUEST}\b",
    rf"XLA_FFI_Error_Code_INTERNAL = {ERROR_INTERNAL}\b",
    r"#define XLA_FFI_API_MAJOR 0\b",
    r"int64_t\* dims;",
    r"typedef XLA_FFI_Error\* XLA_FFI_Handler\(XLA_FFI_CallFrame\* \w+\);",
)
_SCALARS = {
    "size_t": ctypes.c_size_t,
    "int64_t": ctypes.c_int64,
    "int": ctypes.c_int,
    "XLA_FFI_Handler_Traits": ctypes.c_uint32,
}


class ErrorArguments(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("extension_start", ctypes.c_void_p),
        ("message", ctypes.c_char_p),
        ("code", ctypes.c_int),
    )


@functools.cache
def installed_minor_version() -> int | None:
    """The minor version of jaxlib's FFI, or `None` if its call frame is not the one above."""
    try:
        header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    except OSError:
        return None
    return minor_version(header)


def minor_version(header: str) -> int | None:
    header = re.sub(r"//.*|/\*(?s:.*?)\*/", "", header)
    header = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", header)
    minor = re.search(r"#define XLA_FFI_API_MINOR (\d+)", header)
    try:
        matches = all(_locate(header, path) == place for path, place in _FIELDS.items())
    except (LookupError, AttributeError):
        return None
    if minor and matches and all(re.search(fact, header) for fact in _FACTS):
        return int(minor[1])
    return None


def _locate(header: str, path: str) -> tuple[int, int]:
    name, *fields = path.split(".")
    kind, offset = _ctype(header, f"XLA_FFI_{name}"), 0
    for field in fields:
        offset += getattr(kind, field).offset
        kind = dict(kind._fields_)[field]
    return offset, ctypes.sizeof(kind)


def _ctype(header: str, name: str) -> Any:
    if name.endswith("*"):
        return ctypes.c_void_p
    if re.search(rf"typedef enum {{[^}}]*}} {name};", header):
        return ctypes.c_int
    struct = re.search(rf"struct {name} {{([^}}]*)}}", header)
    if struct is None:
        return _SCALARS[name]
    declarations = [line.strip().rpartition(" ") for line in struct[1].split(";")[:-1]]
    fields = [(field, _ctype(header, kind)) for kind, _, field in declarations]
    return type(name, (ctypes.Structure,), {"_fields_": fields})
