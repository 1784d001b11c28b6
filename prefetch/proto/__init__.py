"""The message classes of proto/prefetch.proto.

They are built from its compiled descriptor, which every protobuf release reads, whereas generated
modules refuse releases older than their generator. The pool is private, so they never clash with
a program's own `caffe_pb2`.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_POOL = descriptor_pool.DescriptorPool()
_SCHEMA = Path(__file__).with_name("schema.binpb").read_bytes()
_POOL.AddSerializedFile(
    descriptor_pb2.FileDescriptorSet.FromString(_SCHEMA).file[0].SerializeToString()
)


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"prefetch.{name}"))


Datum = _message("Datum")
BlobProto = _message("BlobProto")
NetState = _message("NetState")
NetParameter = _message("NetParameter")
SolverParameter = _message("SolverParameter")
LayerParameter = _message("LayerParameter")
