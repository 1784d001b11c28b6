"""Against real servers on loopback."""

import gzip
import json
import logging
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import boto3
import numpy as np
import pytest
from moto.server import ThreadedMotoServer

from prefetch import ConfigError, DataLayer, SourceError, derived, open_source
from prefetch.sources.storage import resuming
from tests.sources.writers import example, ir_record, npy, shard, tfrecord, write
from tests.support import engine_threads, eventually, run_python

EACH, SHARDS = 16, 80
TOTAL = EACH * SHARDS


def pixels(number):
    return np.random.default_rng(number).integers(0, 256, (48, 48, 3), np.uint8)


@pytest.fixture(scope="module")
def files():
    runs = (range(n * EACH, (n + 1) * EACH) for n in range(SHARDS))
    tars = (shard([npy(pixels(n)) for n in run], run, run[0], "npy") for run in runs)
    return {f"s-{number:02d}.tar": data for number, data in enumerate(tars)}


@pytest.fixture(autouse=True)
def _quick_and_offline(monkeypatch):
    monkeypatch.setattr(resuming, "RETRY_PAUSES", (0, 0, 0, 0))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    for name in ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


class Handler(BaseHTTPRequestHandler):
    """Serves files, or passes on those of another server, with the faults that are asked for."""

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        name = unquote(url.path).rpartition("/")[2]
        if name not in server.files or server.token != self.headers["Authorization"]:
            return self.send_error(403 if name in server.files else 404)
        data, fault = server.files[name], server.fault(name) if self.command == "GET" else None
        if "/storage/v1/" in url.path and "alt=media" not in url.query:  # Google's metadata
            facts = {"name": name, "bucket": "b", "size": str(len(data)), "generation": "1"}
            data, fault = json.dumps(facts).encode(), None
        if fault == "refuse":
            return self.send_error(503)
        if fault == "drop":
            return None
        wanted = (
            re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "") if server.ranges else None
        )
        self.send_response(206 if wanted else 200)
        if wanted:
            data = data[int(wanted[1]) : int(wanted[2] or len(data)) + 1]
        if fault != "short, and no length":
            self.send_header("Content-Length", str(len(data)))
        if server.versions:
            self.send_header("ETag", f'"{hash(server.files[name])}"')
        self.end_headers()
        if self.command == "GET":
            body = data[: len(data) // 2] if fault else data
            server.sent[name] += len(body)
            self.wfile.write(body)
        return None


@pytest.fixture
def http(files):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.sent, server.fault = dict(files), Counter(), lambda _name: None
    server.ranges, server.versions, server.token = True, True, None
    server.handle_error = lambda *_: None  # a client that wants only the start hangs up
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.pattern = f"{server.url}/s-{{00..{SHARDS - 1}}}.tar"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def faulty(seed=0):
    """Every other try at a file goes wrong in some way."""
    rng, tries = np.random.default_rng(seed), Counter()

    def fault(name):
        tries[name] += 1
        kinds = ["refuse", "drop", "short", "short, and no length"]
        return str(rng.choice(kinds)) if tries[name] % 2 else None

    return fault


def epoch(source, **settings):
    labels = []
    with DataLayer(source, 8, dtype="uint8", layout="NHWC", **settings) as layer:
        for batch in layer:
            assert np.array_equal(batch.data[0], pixels(batch.label[0]))
            labels += batch.label.tolist()
    return labels


RANK = """
import json, sys, numpy as np
from prefetch import DataLayer
from prefetch.sources.storage import resuming
resuming.RETRY_PAUSES = (0,) * 4
options = json.loads(sys.argv[2])
with DataLayer(sys.argv[1], 8, dtype="uint8", shard_window=1, prefetch=2, **options) as layer:
    print([[int(y), int(x.sum())] for data, label in layer for x, y in zip(data, label)])
"""


def two_ranks_with_a_small_cache(files, pattern, **options):
    """Run two processes at once, check what they get, and watch the cache folder meanwhile."""
    cap, results, peak = sum(map(len, files.values())) // 10, {}, 0

    def run(rank):
        environment = {"RANK": str(rank), "WORLD_SIZE": "2", "PREFETCH_CACHE_BYTES": str(cap)}
        results[rank] = run_python(
            RANK, pattern, json.dumps({"counts": EACH, **options}), **environment
        )

    threads = [threading.Thread(target=run, args=(rank,)) for rank in range(2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        derived.make_room(0, derived.folder() / "none", lambda: results.update(size=folder_size()))
        peak = max(peak, results["size"])
        time.sleep(0.02)
    assert [results[rank].returncode for rank in range(2)] == [0, 0], results
    first, second = (json.loads(results[rank].stdout) for rank in range(2))
    assert len(first) == len(second)
    assert sorted(first + second) == [[n, pixels(n).sum()] for n in range(TOTAL)]
    assert cap / 2 < peak <= cap * 1.02
    return [label for label, _ in first]


def folder_size():
    sizes = []
    for path in list(derived.folder().iterdir()):
        try:
            sizes.append(path.stat().st_blocks * 512)
        except FileNotFoundError:
            continue
    return sum(sizes)


def test_two_ranks_read_ten_times_the_cache_over_faulty_http(http, files, tmp_path):
    http.fault = faulty()
    first = two_ranks_with_a_small_cache(files, http.pattern)
    for name, data in files.items():
        write(tmp_path / name, data)
    assert first == epoch(tmp_path, shard_window=1, rank=0, world_size=2)


@pytest.fixture(scope="module")
def s3(files):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
    client.create_bucket(Bucket="bucket")
    for name, data in files.items():
        client.put_object(Bucket="bucket", Key=f"set/{name}", Body=data)
    yield server, {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    server.stop()


def test_two_ranks_read_ten_times_the_cache_from_faulty_s3(s3, files, monkeypatch):
    (server, options), tries = s3, Counter()
    application = server._server.app

    def cut_short(environment, respond):
        body, path = application(environment, respond), environment["PATH_INFO"]
        if environment["REQUEST_METHOD"] == "GET" and path.endswith(".tar"):
            tries[path] += 1
            if tries[path] == 1 and path.endswith(("3.tar", "7.tar")):
                yield b"".join(body)[:5000]
                raise ConnectionAbortedError
        yield from body

    monkeypatch.setattr(server._server, "app", cut_short)
    two_ranks_with_a_small_cache(files, "s3://bucket/set/*.tar", storage_options=options)
    assert tries["/bucket/set/s-03.tar"] > 1
    with pytest.raises(SourceError, match="nothing matches"):
        open_source("s3://bucket/other/", storage_options=options)


def test_google_cloud_storage(http):
    options = {"endpoint_url": http.url, "token": "anon", "project": "dummy"}
    assert sorted(epoch("gs://b/s-0{0..2}.tar", storage_options=options)) == list(range(3 * EACH))


def test_training_starts_on_a_few_shards_and_a_rank_fetches_its_own(http):
    with DataLayer(http.pattern, 8, counts=EACH, rank=1, world_size=4, prefetch=1) as layer:
        labels = [next(batches := iter(layer)).label]
        assert len(http.sent) <= 1 + SHARDS // 4
        labels += [batch.label for batch in batches]
        layer.state_dict()
    used = {f"s-{label // EACH:02d}.tar" for label in np.concatenate(labels)}
    assert len(used) == SHARDS // 4
    assert len(http.sent.keys() - used) <= 1 + 2 * 4  # the first, and the next epoch's start


def test_counts_come_from_a_manifest_or_from_one_reported_scan(http, caplog):
    pattern, names = f"{http.url}/s-0{{0..3}}.tar", [f"s-0{n}.tar" for n in range(4)]
    manifests = {
        "sizes.json": dict.fromkeys(names, EACH),
        "wids.json": {"shardlist": [{"url": name, "nsamples": EACH} for name in names]},
        "timm.json": {"splits": {"train": {"filenames": names, "shard_lengths": [EACH] * 4}}},
    }
    http.files |= {name: json.dumps(manifest).encode() for name, manifest in manifests.items()}
    for name in manifests:
        assert len(open_source(pattern, counts=f"{http.url}/{name}")) == 4 * EACH
    assert len(open_source(f"{http.url}/wids.json")) == 4 * EACH
    assert "s-01.tar" not in http.sent
    assert len(open_source(pattern)) == len(open_source(pattern)) == 4 * EACH
    assert len(epoch(pattern)) == 4 * EACH
    assert (http.sent["s-01.tar"], caplog.text.count("to count")) == (
        len(http.files["s-01.tar"]),
        1,
    )
    with pytest.raises(SourceError, match="holds 16 records, and counts= says 17"):
        epoch(pattern, counts=17)


def test_compressed_tfrecords_with_the_manifest_of_tensorflow_datasets(http):
    for n in range(2):
        records = [example({"image": npy(pixels(k)), "label": k}) for k in range(8 * n, 8 * n + 8)]
        http.files[f"x-train.tfrecord-0000{n}-of-00002"] = gzip.compress(tfrecord(records))
    http.files["info.json"] = b'{"splits": [{"name": "train", "shardLengths": ["8", "8"]}]}'
    pattern = f"{http.url}/x-train.tfrecord-0000{{0,1}}-of-00002"
    assert epoch(pattern, counts=f"{http.url}/info.json", phase="TEST") == list(range(16))


@pytest.mark.parametrize("versions", [True, False])
def test_a_shard_that_changed_is_never_served_from_the_cache(http, versions):
    http.versions, http.ranges, http.fault = versions, False, faulty()
    assert min(epoch(f"{http.url}/s-00.tar")) == 0
    http.files["s-00.tar"] = http.files["s-01.tar"]
    assert min(epoch(f"{http.url}/s-00.tar")) == EACH


def test_a_damaged_or_unwritable_cache_costs_only_time(http, monkeypatch, tmp_path):
    pattern = f"{http.url}/s-0{{0..5}}.tar"
    expected = epoch(pattern)
    for number, path in enumerate(sorted(derived.folder().iterdir())):
        path.write_bytes(path.read_bytes()[: 512 * number])
    assert epoch(pattern) == expected
    monkeypatch.setenv("PREFETCH_CACHE_DIR", str(write(tmp_path / "a file", b"")))
    assert epoch(pattern) == expected


def test_failures_are_named_without_secrets_and_can_be_retried(http, caplog):
    caplog.set_level(logging.INFO, "prefetch")
    http.token = "Bearer right"
    options = {"storage_options": {"headers": {"Authorization": http.token}}, "counts": EACH}
    for url, message in ((f"{http.url}/s-00.tar?key=hush", "403"), (f"{http.url}/none.tar", "404")):
        with pytest.raises(SourceError, match=message) as caught:
            open_source(url)
        assert "hush" not in str(caught.value) + caplog.text
    http.fault = lambda name: "refuse" if name == "s-01.tar" else None
    with DataLayer(
        f"{http.url}/s-0{{0,1}}.tar",
        2 * EACH,
        phase="TEST",
        shard_window=0,
        **options,
        last_batch="pad",
        prefetch=1,
    ) as layer:
        with pytest.raises(SourceError, match=r"cannot fetch .*s-01\.tar.*503"):
            layer.forward()
        http.fault = lambda _name: None
        assert layer.forward().label.tolist() == list(range(2 * EACH))


def test_closing_does_not_wait_for_a_stalled_server(http, monkeypatch):
    monkeypatch.setattr("prefetch.background._PATIENT_SECONDS", 100)  # for a kernel to be compiled
    release = threading.Event()
    http.fault = lambda name: release.wait(250) and None if name > "s-03" else None
    layer = DataLayer(http.pattern, 8, counts=EACH, phase="TEST")
    layer.forward()
    layer.close()
    assert [thread for thread in engine_threads() if "background" not in thread.name] == []
    release.set()
    assert eventually(lambda: not engine_threads())


def test_the_form_of_labels_does_not_depend_on_how_much_has_arrived(http):
    http.files["a.rec"] = b"".join(ir_record(npy(pixels(0)), [1.0] * (2 + n), n) for n in range(90))
    assert open_source(f"{http.url}/a.rec", counts=90).blank_labels().shape == (0, 9)
    assert open_source(f"{http.url}/a.rec").blank_labels().shape == (0, 91)


def test_plain_samples_stream_in_windows(http):
    samples = open_source(http.pattern, counts=EACH).shuffle().decode().to_tuple("cls npy")
    label, image = next(iter(samples))
    assert np.array_equal(image, pixels(label))
    assert len(http.sent) <= 9


def test_pipes_run_only_when_allowed_and_a_failing_one_is_an_error(files, tmp_path):
    for name in ("s-00.tar", "s-01.tar"):
        write(tmp_path / name, files[name])
    command = f"pipe:touch {tmp_path}/ran; cat {tmp_path}/s-0{{0,1}}.tar"
    prototxt = f'layer {{ type: "Data" data_param {{ source: "{command}" batch_size: 2 }} }}'
    with pytest.raises(ConfigError, match="allow_pipe"):
        DataLayer.from_prototxt(write(tmp_path / "net", prototxt.encode()))
    assert not (tmp_path / "ran").exists()
    assert sorted(epoch(command, allow_pipe=True)) == list(range(2 * EACH))
    with pytest.raises(SourceError, match="status 3: oh no"):
        epoch(f"{command}; echo oh no >&2; exit 3", allow_pipe=True)


@pytest.mark.parametrize("command", ["sleep 100", "exec >&-; sleep 100"])
def test_a_silent_pipe_is_given_up(monkeypatch, command):
    monkeypatch.setattr("prefetch.sources.storage.transport.SILENT_SECONDS", 0.05)
    monkeypatch.setattr("prefetch.sources.storage.resuming.RETRY_PAUSES", (0,))
    with pytest.raises(SourceError, match="gave nothing"):
        open_source(f"pipe:{command}", allow_pipe=True)


def test_pipes_work_in_a_process_with_many_open_files(files, tmp_path):
    code = """
import os, resource, sys, prefetch
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
held = [os.dup(1) for _ in range(1024)]
print(len(prefetch.open_source(f"pipe:cat {sys.argv[1]}", allow_pipe=True)))
"""
    result = run_python(code, write(tmp_path / "a.tar", files["s-00.tar"]))
    assert result.stdout == f"{EACH}\n", result.stderr


def test_a_forked_child_leaves_the_parents_connections_open(http):
    code = """
import gc, os, sys, weakref, prefetch
from fsspec.implementations.http import HTTPFileSystem
prefetch.open_source(sys.argv[1], counts=16)
clients = [weakref.ref(client) for client in HTTPFileSystem._cache.values()]
if not os.fork():
    gc.collect()
    os._exit(not (clients and all(client() for client in clients)))
print(os.wait()[1])
"""
    result = run_python(code, http.pattern)
    assert result.stdout == "0\n", result.stderr
