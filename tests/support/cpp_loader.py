"""Loads an export with TensorFlow's C++ loader and prints the scores of one user's recommendations.

Run as `python -I -S cpp_loader.py TENSORFLOW_DIRECTORY EXPORT INPUT OUTPUT USER`, so that nothing but the standard
library can be imported. INPUT and OUTPUT are tensor names.
"""

import ctypes
import json
import sys
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

TF_STRING = 7
TF_STRING_BYTES = 24
tensorflow_directory, export_directory, input_name, output_name, user = sys.argv[1:]
ctypes.CDLL(f"{tensorflow_directory}/libtensorflow_framework.so.2", ctypes.RTLD_GLOBAL)
library = ctypes.CDLL(f"{tensorflow_directory}/libtensorflow_cc.so.2", ctypes.RTLD_GLOBAL)


def call_c_api(name, *arguments, return_type=c_void_p):
    function = getattr(library, name)
    function.restype = return_type
    result = function(*arguments)
    return c_void_p(result) if return_type is c_void_p else result


def check_status():
    if call_c_api("TF_GetCode", status, return_type=c_int):
        sys.exit(call_c_api("TF_Message", status, return_type=c_char_p).decode())


class TfOutput(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def find_tensor(name):
    operation, index = name.split(":")
    return byref(TfOutput(call_c_api("TF_GraphOperationByName", graph, operation.encode()), int(index)))


status = call_c_api("TF_NewStatus")
graph = call_c_api("TF_NewGraph")
options = call_c_api("TF_NewSessionOptions")
tags = (c_char_p * 1)(b"serve")
session = call_c_api(
    "TF_LoadSessionFromSavedModel", options, None, export_directory.encode(), tags, 1, graph, None, status
)
check_status()

request = call_c_api("TF_AllocateTensor", TF_STRING, (c_int64 * 1)(1), 1, c_size_t(TF_STRING_BYTES))
response = c_void_p()
call_c_api("TF_StringInit", call_c_api("TF_TensorData", request))
call_c_api("TF_StringCopy", call_c_api("TF_TensorData", request), user.encode(), c_size_t(len(user.encode())))
feed = (find_tensor(input_name), byref(request), 1)
fetch = (find_tensor(output_name), byref(response), 1)
call_c_api("TF_SessionRun", session, None, *feed, *fetch, None, 0, None, status)
check_status()
score_count = call_c_api("TF_TensorElementCount", response, return_type=c_int64)
print(json.dumps(call_c_api("TF_TensorData", response, return_type=POINTER(c_float))[:score_count]))
