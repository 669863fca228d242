"""The parts of jaxlib's `xla/ffi/api/c_api.h` that the handler touches. A test compares the offsets."""

import ctypes
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_void_p

API_VERSION = (0, 3)
METADATA_EXTENSION = 1
CANCELLED, INTERNAL = 1, 13


def _struct(name: str, **fields: type) -> type[ctypes.Structure]:
    """Nearly every structure opens with its own size and a list of extensions."""
    members = [("struct_size", c_size_t), ("extension_start", c_void_p), *fields.items()]
    return type(name, (ctypes.Structure,), {"_fields_": members})


class Metadata_Extension(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", c_void_p))


Api_Version = _struct("Api_Version", major_version=c_int, minor_version=c_int)


class Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("api_version", Api_Version), ("traits", c_uint32))


Buffer = _struct("Buffer", dtype=c_int, data=c_void_p, rank=c_int64, dims=c_void_p)
Args = _struct("Args", size=c_int64, types=c_void_p, args=c_void_p)
Rets = _struct("Rets", size=c_int64, types=c_void_p, rets=c_void_p)
Attrs = _struct("Attrs", size=c_int64, types=c_void_p, names=c_void_p, attrs=c_void_p)
CallFrame = _struct(
    "CallFrame", api=c_void_p, ctx=c_void_p, stage=c_int, args=Args, rets=Rets, attrs=Attrs, future=c_void_p
)

# The arguments of the functions that the handler calls, by the function's name.
ARGUMENTS = {
    name: _struct(f"{name}_Args", **fields)  # type: ignore[arg-type]
    for name, fields in {
        "Error_Create": {"message": c_void_p, "errc": c_int},
        "Error_Destroy": {"error": c_void_p},
        "Stream_Get": {"ctx": c_void_p, "stream": c_void_p},
        "ThreadPool_Schedule": {"ctx": c_void_p, "task": c_void_p, "data": c_void_p},
        "ThreadPool_NumThreads": {"ctx": c_void_p, "num_threads": c_void_p},
        "Future_Create": {"future": c_void_p},
        "Future_SetAvailable": {"future": c_void_p},
        "Future_SetError": {"future": c_void_p, "error": c_void_p},
    }.items()
}

# Each function's place in the table of function pointers that follows the head of `Api`.
Api = _struct("Api", api_version=Api_Version, internal_api=c_void_p)
_PLACES = {
    "Error_Create": 0,
    "Error_Destroy": 2,
    "Stream_Get": 4,
    "ThreadPool_Schedule": 11,
    "ThreadPool_NumThreads": 12,
    "Future_Create": 13,
    "Future_SetAvailable": 14,
    "Future_SetError": 15,
}


def function_offset(name: str) -> int:
    return ctypes.sizeof(Api) + ctypes.sizeof(c_void_p) * _PLACES[name]


def field(struct: type[ctypes.Structure], path: str) -> tuple[int, type]:
    """The offset and type of a field, which may be nested: `args.size`."""
    offset, member = 0, struct
    for name in path.split("."):
        offset += getattr(member, name).offset
        member = {entry[0]: entry[1] for entry in member._fields_}[name]  # type: ignore[assignment]
    return offset, member
