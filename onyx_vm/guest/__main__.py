import sys

if sys.version_info < (3, 12):
    # Here None hashes by its address, so a set that holds it has another order in each process. Give
    # it a fixed hash, as later versions do, before any import builds a table with None as a key.
    import ctypes

    TP_HASH = 15 * ctypes.sizeof(ctypes.c_void_p)
    always_one = ctypes.cast(ctypes.pythonapi.Py_IsNone, ctypes.c_void_p).value
    ctypes.c_void_p.from_address(id(type(None)) + TP_HASH).value = always_one
    ctypes._reset_cache()  # type: ignore[attr-defined]

import gc

# Imports make many objects and no garbage.
gc.disable()

from onyx_vm.guest.serve import serve  # noqa: E402

serve()
