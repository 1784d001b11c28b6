"""Datasets in each format, written by its own library or from its specification."""

import gzip
import io
import json
import pickle
import struct
import tarfile
import zlib

import google_crc32c
import h5py
import lmdb
import msgpack
import numpy as np
import plyvel

from tests.support import encoded_datum, field, raw_datum, varint, write_lmdb

RECORDIO_MAGIC = bytes.fromhex("0a23d7ce")


def masked(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def example(features, packed=True):
    def feature(value):
        values = value if isinstance(value, list) else [value]
        if values and isinstance(values[0], bytes):
            return field(1, b"".join(field(1, each) for each in values))
        if values and isinstance(values[0], float):
            return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
        if packed:
            return field(3, field(1, b"".join(map(varint, values))))
        return field(3, b"".join(field(1, each) for each in values))

    entries = (field(1, name.encode()) + field(2, feature(v)) for name, v in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def tfrecord(payloads):
    lengths = ((struct.pack("<Q", len(data)), data) for data in payloads)
    return b"".join(size + masked(size) + data + masked(data) for size, data in lengths)


def tar(members, tar_format=tarfile.USTAR_FORMAT):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=tar_format) as archive:
        for name, data in members:
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def shard(files, labels, first=0, suffix="jpg"):
    members = []
    for number, (data, label) in enumerate(zip(files, labels, strict=True), first):
        members += [(f"{number:05d}.cls", b"%d" % label), (f"{number:05d}.{suffix}", data)]
    return tar(members)


def ir_record(data, label, number=0):
    """One RecordIO record, cut wherever its payload holds the magic number."""
    vector = isinstance(label, list)
    header = struct.pack(
        "<IfQQ", len(label) * vector if vector else 0, 0 if vector else label, number, 0
    )
    payload = header + (struct.pack(f"<{len(label)}f", *label) if vector else b"") + data
    cuts = [at for at in range(0, len(payload), 4) if payload[at : at + 4] == RECORDIO_MAGIC]
    parts = [payload[a + 4 : b] for a, b in zip([-4, *cuts], [*cuts, None], strict=True)]
    kinds = [1, *[2] * (len(parts) - 2), 3] if cuts else [0]
    return b"".join(
        RECORDIO_MAGIC + struct.pack("<I", kind << 29 | len(part)) + part + bytes(-len(part) % 4)
        for kind, part in zip(kinds, parts, strict=True)
    )


def mindrecord(files, labels, name="data.mindrecord"):
    def page(bodies):
        return b"".join(struct.pack("<Q", len(body)) + body for body in bodies)

    blobs, raw = page(files), page(msgpack.packb({"label": int(label)}) for label in labels)
    pages = [(0, "BLOB_DATA", len(blobs)), (1, "RAW_DATA", len(raw))]
    types = {"data": {"type": "bytes"}, "label": {"type": "int32"}}
    header = {
        "header_size": 4096,
        "page": [dict(zip(("page_id", "page_type", "page_size"), p, strict=True)) for p in pages],
        "page_size": len(blobs) + len(raw),
        "schema": [{"blob_fields": ["data"], "schema": types}],
        "shard_addresses": [name],
        "version": "3.0",
    }
    text = json.dumps(header).encode()
    return (struct.pack("<Q", len(text)) + text).ljust(4096, b"\0") + blobs + bytes(len(raw)) + raw


def npy(array):
    out = io.BytesIO()
    np.save(out, array)
    return out.getvalue()


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def write_pairs(path, pairs):
    with lmdb.open(str(path), map_size=1 << 30, lock=False) as env, env.begin(write=True) as txn:
        for key, value in pairs:
            txn.put(key, value)
    return path


def write_leveldb(path, values, compact=True, **options):
    database = plyvel.DB(str(path), create_if_missing=True, **options)
    with database.write_batch() as batch:
        for number, value in enumerate(values):
            batch.put(b"%08d" % number, value)
    if compact:
        database.compact_range()
    database.close()
    return path


def encoded_sources(root, files, labels):
    """The same image files in every format that holds files. `labels` must be sorted."""
    pairs, half = list(zip(files, labels, strict=True)), len(files) // 2
    names = [f"class{label}/{number:04d}.jpg" for number, label in enumerate(labels)]
    for name, data in zip(names, files, strict=True):
        write(root / "folder" / name, data)
    lines = "".join(f"folder/{name} {label}\n" for name, label in zip(names, labels, strict=True))
    records = [example({"image/class/label": y, "image/encoded": x}) for x, y in pairs]
    datums = [encoded_datum(*pair) for pair in pairs]
    write(root / "tf/train-00000-of-00002", tfrecord(records[:half]))
    write(root / "tf/train-00001-of-00002", tfrecord(records[half:]))
    write(root / "wds/0.tar", shard(files[:half], labels[:half]))
    write(root / "wds/1.tar", shard(files[half:], labels[half:], half))
    tuples = [(b"%d" % number, pickle.dumps(pair)) for number, pair in enumerate(pairs)]
    packed = [(b"%08d" % number, msgpack.packb(pair)) for number, pair in enumerate(pairs)]
    return {
        "lmdb": write_lmdb(root / "lmdb", datums),
        "folder": root / "folder",
        "list": write(root / "list.txt", lines.encode()),
        "tfrecord": root / "tf",
        "tfrecord gzip": write(root / "tf.gz", gzip.compress(tfrecord(records))),
        "tfrecord zlib": write(root / "tf.z", zlib.compress(tfrecord(records))),
        "recordio": write(root / "a.rec", b"".join(ir_record(*p, n) for n, p in enumerate(pairs))),
        "tar": f"{root}/wds/{{0..1}}.tar",
        "tgz": write(root / "all.tgz", gzip.compress(shard(files, labels))),
        "mindrecord": write(root / "data.mindrecord", mindrecord(files, labels)),
        "pickled tuples": write_pairs(root / "tuples", [*tuples, (b"__len__", pickle.dumps(1))]),
        "msgpack tuples": write_pairs(root / "packed", [*packed, (b"__keys__", b"\x90")]),
        "leveldb": write_leveldb(root / "leveldb", datums),
        "leveldb log": write_leveldb(root / "log", datums, False, write_buffer_size=1 << 28),
        "object": pairs,
    }


def raw_sources(root, pixels, labels):
    """The same RGB pixels, of shape (count, 32, 32, 3), in every format that holds pixels."""
    planes, numbers = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)), labels.tolist()
    rows = planes.reshape(len(planes), -1)
    sides = {"height": 32, "width": 32, "depth": 3}
    pairs = list(zip(pixels, numbers, strict=True))
    for name, options in (("plain", {}), ("packed", {"compression": "gzip"})):
        with h5py.File(root / f"{name}.h5", "w") as file:
            file.create_dataset("data", data=planes, **options)
            file.create_dataset("label", data=labels, **options)
    np.savez(root / "both.npz", x=pixels, y=labels)
    datums = map(raw_datum, planes, numbers)
    records = (example({"image_raw": x.tobytes(), "label": y, **sides}) for x, y in pairs)
    return {
        "lmdb": write_lmdb(root / "raw_lmdb", datums),
        "cifar python": write(
            root / "py/data_batch_1", pickle.dumps({"data": rows, "labels": numbers}, 2)
        ),
        "cifar binary": write(
            root / "bin/data_batch_1.bin", np.c_[labels.astype("u1"), rows].tobytes()
        ),
        "cifar-100 binary": write(
            root / "100/train.bin",
            np.c_[labels.astype("u1") // 2, labels.astype("u1"), rows].tobytes(),
        ),
        "arrays": (pixels, labels),
        "planar arrays": {"data": planes, "label": labels},
        "npy": (write(root / "x.npy", npy(pixels)), write(root / "y.npy", npy(labels))),
        "npz": root / "both.npz",
        "hdf5": root / "plain.h5",
        "hdf5 gzip": root / "packed.h5",
        "tfrecord": write(root / "raw.tfrecord", tfrecord(records)),
        "tar": write(root / "raw.tar", shard(list(map(npy, pixels)), numbers, suffix="npy")),
        "object": pairs,
    }
