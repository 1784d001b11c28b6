"""The message classes of proto/prefetch.proto.

They are built from its compiled descriptor, which every protobuf release reads, whereas generated
modules refuse releases older than their generator. The pool is private, so they never clash with
a program's own `caffe_pb2`.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_SCHEMA = Path(__file__).with_name("schema.binpb").read_bytes()
# All classes are kept, as protobuf 4 crashes if that of a nested message has been collected.
_CLASSES: dict[str, Any] = message_factory.GetMessages(
    descriptor_pb2.FileDescriptorSet.FromString(_SCHEMA).file, descriptor_pool.DescriptorPool()
)

Datum = _CLASSES["prefetch.Datum"]
Example = _CLASSES["prefetch.Example"]
BlobProto = _CLASSES["prefetch.BlobProto"]
NetState = _CLASSES["prefetch.NetState"]
NetParameter = _CLASSES["prefetch.NetParameter"]
SolverParameter = _CLASSES["prefetch.SolverParameter"]
LayerParameter = _CLASSES["prefetch.LayerParameter"]
