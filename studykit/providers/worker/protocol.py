"""Messages between the kit and a worker: a JSON header, then each buffer's raw bytes."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

# A tensor in a message (a wire tensor): ONNX's element type, the shape, and the bytes in TensorProto's packing.
Tensor = tuple[int, Sequence[int], Any]
NUMPY_TYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
}


class UnsupportedError(Exception):
    """The provider does not support this case, or cannot run at all."""


class Channel:
    """One end of the connection between the kit and a worker.

    A pipe copies twice and wakes the other side often, so buffers that fit go through `shared_buffer`, a file
    that both sides map. The sides take turns, so one shared buffer serves both directions.
    """

    def __init__(self, incoming: Any, outgoing: Any, shared_buffer_path: str = "") -> None:
        """Read from the stream `incoming` and write to `outgoing`; map `shared_buffer_path` unless it is empty."""
        self.incoming = incoming
        self.outgoing = outgoing
        self.shared_buffer = np.zeros(0, np.uint8)
        if shared_buffer_path:
            self.shared_buffer = np.asarray(np.memmap(shared_buffer_path, np.uint8, "r+"))
        # glibc gives freed megabytes back to the system, and faults them in again for the next tensor,
        # until it has once freed a larger block.
        np.empty(2**25 - 2**13, np.uint8)

    def send(self, header: dict[str, Any], buffers: Sequence[Any] = ()) -> None:
        """Write one message: the JSON `header`, then `buffers`.

        A buffer of at least 32 KiB goes through `shared_buffer` if it fits in the remaining space, and any other
        through the pipe.
        """
        locations, piped_buffers, shared_offset = [], [], 0
        for buffer in buffers:
            is_shared = 2**15 <= len(buffer) <= self.shared_buffer.size - shared_offset
            locations.append([len(buffer), shared_offset if is_shared else None])
            if is_shared:
                self.shared_buffer[shared_offset : shared_offset + len(buffer)] = np.frombuffer(buffer, np.uint8)
                shared_offset += len(buffer)
            else:
                piped_buffers.append(buffer)
        header_bytes = json.dumps({**header, "places": locations}).encode()
        for chunk in (struct.pack("<I", len(header_bytes)) + header_bytes, *piped_buffers):
            self.outgoing.write(chunk)
        self.outgoing.flush()

    def receive(self) -> tuple[dict[str, Any], list[Any]]:
        """Read one message and return its header and buffers. Raises EOFError if the other side has closed the pipe."""
        (header_size,) = struct.unpack("<I", self._read_bytes(4))
        header = json.loads(self._read_bytes(header_size).tobytes())
        buffers = [
            self._read_bytes(size) if offset is None else self.shared_buffer[offset : offset + size].copy()
            for size, offset in header.pop("places")
        ]
        return header, buffers

    def _read_bytes(self, size: int) -> Any:
        """Read exactly `size` bytes from the pipe into a uint8 array, or raise EOFError."""
        buffer = np.empty(size, np.uint8)
        if size and self.incoming.readinto(buffer) != size:
            raise EOFError
        return buffer


def get_raw_bytes(array: Any) -> Any:
    """Return the bytes of `array` as a flat uint8 array, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def to_array(tensor: Tensor) -> Any:
    """Convert the wire `tensor` to a numpy array. The types that numpy lacks need onnx."""
    element_type, shape, data = tensor
    if element_type in NUMPY_TYPES:
        return np.frombuffer(data, NUMPY_TYPES[element_type]).reshape(shape)
    import onnx

    return onnx.numpy_helper.to_array(onnx.TensorProto(data_type=element_type, dims=shape, raw_data=bytes(data)))


def load_model(model: Any) -> Any:
    """Return the ModelProto for `model`, which is a file path or serialized bytes."""
    import onnx

    return onnx.load(model) if isinstance(model, str) else onnx.load_from_string(model)


def from_array(array: Any) -> Tensor:
    """Convert `array` to a wire tensor: (ONNX element type, shape, bytes).

    Raises UnsupportedError for an array of strings or objects.
    """
    array = np.asarray(array)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    element_type = _ELEMENT_TYPES.get(array.dtype)
    if element_type:
        return element_type, array.shape, get_raw_bytes(array)
    if array.dtype.kind in "OSU":
        raise UnsupportedError("tensors of strings and sequences of tensors are not numbers")
    import onnx

    tensor = onnx.numpy_helper.from_array(array)
    return tensor.data_type, array.shape, tensor.raw_data


_ELEMENT_TYPES = {np.dtype(name): element_type for element_type, name in NUMPY_TYPES.items()}
