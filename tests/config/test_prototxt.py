import numpy as np
import pytest

from prefetch import ConfigError, DataLayer, Transform, open_source, recipes
from prefetch.config import read_prototxt
from tests.support import ROOT, raw_lmdb, run_python, stream

LAYER = """layer {
  name: "d" type: "Data" top: "data" top: "label"
  data_param { source: "%s" batch_size: 6 %s }
  transform_param {
    %s
  }
}
"""


@pytest.fixture
def write(tmp_path):
    def save(text, name="net.prototxt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


# For each real file: how to ask, and then its batch size and crop, or what the error says.
REAL_FILES = {
    "BVLC_caffe_caffenet": ({}, (256, 227)),
    "BVLC_caffe_flickr_style": ({}, (50, 227)),
    "BVLC_caffe_hdf5_nonlinear": ({}, (10, 0)),
    "BVLC_caffe_lenet_consolidated_solver": ({"phase": "TEST"}, (100, 0)),
    "BVLC_caffe_linreg": ({}, "DummyData are not supported"),
    "BVLC_caffe_mnist_autoencoder": ({"phase": "TEST", "stages": ["test-on-test"]}, (100, 0)),
    "BVLC_caffe_mnist_autoencoder_solver": (
        {},
        "examples/mnist/mnist_autoencoder.prototxt is not in",
    ),
    "BVLC_caffe_mnist_siamese": ({}, (64, 0)),
    "BVLC_caffe_pascal_window": ({}, "WindowData are not supported"),
    "BVLC_caffe_v0_alexnet": ({}, (256, 227)),
    "BVLC_caffe_v1_cifar10_full": ({}, (100, 0)),
    "BVLC_caffe_v1_cifar10_old_transform": ({}, (100, 0)),
    "BVLC_caffe_v1_imagenet_val": ({}, (50, 227)),
    "NVIDIA_DIGITS_lenet": ({"stages": "val"}, (32, 0)),
    "NVIDIA_caffe_alexnet_augment": ({}, (1024, 227)),
    "NVIDIA_caffe_cifar10_nv": ({"phase": "TEST"}, (512, 28)),
    "NVIDIA_caffe_detectnet": ({"name": "train_label"}, (10, 0)),
    "NVIDIA_caffe_resnet50_fp16": ({}, (1024, 224)),
    "NVIDIA_caffe_trt": ({"phase": "TEST"}, (1, 224)),
    "chuanqi305_MobileNet-SSD_train": ({}, "AnnotatedData are not supported"),
    "forresti_SqueezeNet_v1_0": ({"phase": "TEST"}, (25, 227)),
    "intel_caffe_resnet50_aspect": ({}, ":18: random_aspect_ratio_param .*not supported"),
    "intel_caffe_vgg16_crlf": ({}, (64, 224)),
    "tidsp_caffe-jacinto-models_cifar10": ({}, (64, 32)),
    "yahoo_CaffeOnSpark_cosdata": ({}, "CoSData are not supported"),
    "yahoo_CaffeOnSpark_memorydata": ({}, "source is unknown or not supported"),
}


def test_every_real_file_gives_its_settings_or_says_what_is_not_supported(shared):
    paths = sorted((shared / "prototxt").glob("*.prototxt"))
    assert {path.stem for path in paths} >= set(REAL_FILES)
    for name, (choice, expected) in REAL_FILES.items():
        path = shared / f"prototxt/{name}.prototxt"
        if isinstance(expected, str):
            with pytest.raises(ConfigError, match=expected):
                read_prototxt(path, **choice)
        else:
            settings = read_prototxt(path, **choice)
            assert (settings["batch_size"], settings["transform"].crop_size) == expected, name


def test_nvcaffes_resnet_runs_on_jpegs(shared, jpeg_database):
    mean = shared / "prototxt/NVIDIA_caffe_imagenet_mean.binaryproto"
    path = shared / "prototxt/NVIDIA_caffe_resnet50_fp16.prototxt"
    changes = {"source": jpeg_database, "batch_size": 24, "mean_file": mean, "allow_upscale": True}
    with DataLayer.from_prototxt(path, **changes) as layer:
        data, _ = layer.forward()
        assert (data.shape, data.dtype) == ((24, 3, 224, 224), np.float16)
        assert 0.1 < np.abs(data).max() < 1
        assert layer.stats()["cached_records"] > 0


def test_a_file_gives_what_the_same_settings_give_in_python(write, database):
    text = LAYER % (database, "", "crop_size: 9 mirror: true mean_value: [1, 2, 3.3] scale: 0.017")
    transform = Transform(crop_size=9, mirror=True, mean_value=[1, 2, 3.3], scale=0.017)
    with DataLayer.from_prototxt(write(text)) as layer:
        assert np.array_equal(
            layer.forward().data, stream(database, 6, transform, shuffle=False)[0]
        )


def test_the_text_format_and_files_as_people_save_them(write):
    clean = LAYER % ("a b/é", "", "mirror: true mean_value: 1 mean_value: .5 channel_order: RGB")
    terse = """layer: < name: 'd', type: "Da" 'ta'; top: ["data", "label"] # a stray " quote
        data_param < source: "a b" "/\\303\\251" batch_size: 0x6 backend: 1 >
        transform_param: { mirror: t mean_value: [1f, 5e-1] channel_order: "rgb" } >"""
    bare = clean[len("layer {") : -2]
    saved = [
        b"\xef\xbb\xbf" + clean.replace("\n", "\r\n").encode(),
        b"# caf\xe9\n" + clean.encode(),
    ]
    for text in (terse, bare, clean.replace("  ", "\t"), *saved):
        assert read_prototxt(write(text)) == read_prototxt(write(clean))


def test_what_does_not_concern_the_chosen_layer_is_passed_over(write):
    others = """fork_setting: { x: [ { y: - 1 } ] } default_forward_math: WHATEVER
        layer { type: "Conv" convolution_param { engine: MKL2017 } transform_param { odd: 1 } }
        layer { type: "Data" include { phase: TEST } data_param { backend: ROCKSDB typo: 1 } }"""
    text = (LAYER % ("db", "", "")).replace('name: "d"', 'name: "d" source_class: "x"')
    assert read_prototxt(write(others + text))["batch_size"] == 6


@pytest.mark.parametrize(
    ("data", "transform", "message"),
    [
        ("", "crop_sise: 3", r"net.prototxt:5: crop_sise .* crop_size$"),
        ("shufle: true", "", r"net.prototxt:3: shufle .* shuffle$"),
        ("batch_size: 7", "", r":3: batch_size: .*multiple"),
        ("backend: ROCKSDB", "", r":3: backend: .*ROCKSDB"),
        ("", "crop_size: -3", r":5: crop_size: "),
        ("", "crop_size { x: 1 }", r":5: crop_size takes a value"),
        ("", "mirror true", r":5: expected ':'"),
        ("", "mean_value: 1 mean_file: 'm'", r":4: mean_file and mean_value"),
        ("", "a {" * 5000, r":5: nested"),
        ("", "} tranform_param {", r":5: tranform_param .* transform_param$"),
        ("", "x {", r"the end of the file"),
    ],
)
def test_a_mistake_is_reported_with_file_and_line(write, data, transform, message):
    with pytest.raises(ConfigError, match=message):
        read_prototxt(write(LAYER % ("db", data, transform)))


def named_layers(rules):
    return "".join(
        f'layer {{ name: "{name}" type: "Data" data_param {{ source: "{name}" }} {rule} }}\n'
        for name, rule in rules.items()
    )


def test_phases_stages_and_levels(write):
    rules = {
        "train": "include { phase: TRAIN max_level: 0 }",
        "deep": "include { min_level: 2 } include { stage: 'a' stage: 'b' }",
        "val": "include { phase: TEST stage: 'a' not_stage: 'b' }",
        "rest": "exclude { phase: TRAIN } exclude { stage: 'a' }",
    }
    path = write(named_layers(rules))
    assert read_prototxt(path)["source"] == "train"
    assert read_prototxt(path, level=2)["source"] == "deep"
    assert read_prototxt(path, "TEST", stages=["a"])["source"] == "val"
    assert read_prototxt(path, "TEST", stages=["a", "b"])["source"] == "deep"
    assert read_prototxt(path, "test")["source"] == "rest"
    assert read_prototxt(path, "TEST", level=2, name="rest")["source"] == "rest"
    with pytest.raises(ConfigError, match=r"pass name=: 'deep' .*'rest'"):
        read_prototxt(path, "TEST", level=2)
    with pytest.raises(ConfigError, match=r"no data layer suits .*level 1"):
        read_prototxt(path, level=1)


def test_a_solver_names_its_nets_and_their_states(write):
    rules = {name: f"include {{ stage: '{name}' }}" for name in ("fit", "first", "second")}
    write(named_layers(rules))
    solver = """net: "net.prototxt" base_lr: 0.1 solver_mode: GPU train_state { stage: "fit" }
        test_iter: 1 test_state { stage: "first" } test_iter: 1 test_state { stage: "second" }"""
    path = write(solver, "solver.prototxt")
    assert read_prototxt(path)["source"] == "fit"
    assert read_prototxt(path, "TEST")["source"] == "first"
    assert read_prototxt(path, "TEST", stages=["second"])["source"] == "second"


def test_old_transform_fields_win_in_v1_and_are_reported_otherwise(write, caplog):
    modern = LAYER % ("db", "crop_size: 5 rand_skip: 9", "crop_size: 7")
    assert read_prototxt(write(modern))["transform"].crop_size == 7
    assert ":3: crop_size has no effect" in caplog.text
    assert ":3: rand_skip has no effect" in caplog.text
    v1 = modern.replace("layer", "layers").replace('"Data"', "DATA")
    assert read_prototxt(write(v1 + "layers { type: SOME_FORKS_OWN }"))["transform"].crop_size == 5
    with pytest.raises(ConfigError, match="both `layer` and"):
        read_prototxt(write(v1 + modern))


def test_nvcaffes_layer_settings(write, database):
    text = LAYER % (
        database,
        "threads: 3 prefetch: 2",
        "forward_packing: NHWC use_gpu_transform: true",
    )
    path = write("default_forward_type: FLOAT16 " + text.replace('top: "label"', ""))
    with DataLayer.from_prototxt(path) as layer:
        data, label = layer.forward()
        assert (data.shape, data.dtype, label) == ((6, 20, 23, 3), np.float16, None)
        assert [layer.stats()[name] for name in ("threads", "parser_threads", "prefetch")] == [
            3,
            1,
            2,
        ]


def test_with_several_ranks_the_batchs_scope_must_be_said(write, database, monkeypatch):
    ranks = {"rank": 1, "world_size": 8}
    path = write(LAYER % (database, "", ""))
    with pytest.raises(ConfigError, match="batch_scope"):
        DataLayer.from_prototxt(path, **ranks)
    assert DataLayer.from_prototxt(path, batch_scope="rank", **ranks).shape[0] == 6
    for name, value in {"RANK": "1", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert DataLayer.from_prototxt(write(LAYER % (database, "batch_scope: HOST", ""))).shape[0] == 2


def test_overrides(write, database):
    path = write('layer { type: "Data" data_param { batch_size: 6 } }')
    assert DataLayer.from_prototxt(path, source=database, crop_size=5).shape == (6, 3, 5, 5)
    with pytest.raises(ConfigError, match="pass source="):
        DataLayer.from_prototxt(path)
    with pytest.raises(ConfigError, match="nearest setting is threads"):
        DataLayer.from_prototxt(path, thread=2)


def test_paths_are_found_from_the_working_folder_and_then_from_the_file(
    write, tmp_path, monkeypatch
):
    path = write(LAYER % ("db", "", ""))
    (tmp_path / "db").touch()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert read_prototxt(path)["source"] == str(tmp_path / "db")
    (tmp_path / "elsewhere/db").touch()
    assert read_prototxt(path)["source"] == "db"


@pytest.mark.parametrize(("phase", "use"), [("TRAIN", "train"), ("TEST", "val")])
@pytest.mark.parametrize(
    ("config", "shape", "recipe"),
    [
        ("lenet", (1, 28, 28), None),
        ("caffenet", (3, 256, 256), None),
        ("cifar10", (3, 32, 32), "cifar"),
        ("resnet50", (3, 60, 70), "imagenet"),
        ("resnet101", (3, 60, 70), "imagenet"),
        ("se_resnet50", (3, 60, 70), "imagenet"),
    ],
)
def test_the_ready_configs(tmp_path, config, shape, recipe, phase, use):
    images = np.random.default_rng(0).integers(0, 256, (4, *shape), np.uint8)
    source = open_source(raw_lmdb(tmp_path, images), stored_order="RGB")
    with DataLayer.from_prototxt(
        ROOT / f"configs/{config}.prototxt", phase, source=source, batch_size=4
    ) as layer:
        data, _ = layer.forward()
    assert data.shape == layer.shape
    changes = {
        "resnet101": {"mean": (0.475, 0.451, 0.392), "std": (0.275, 0.267, 0.278)},
        "se_resnet50": {"mean_value": (123.68, 116.78, 103.94), "std": None}
        | ({"size": 256, "resize": 292} if use == "val" else {}),
    }.get(config, {})
    if recipe:
        assert np.array_equal(
            data, stream(source, 4, getattr(recipes, f"{recipe}_{use}")(**changes))[0]
        )


def test_the_compiled_schema_is_current(tmp_path):
    pytest.importorskip("grpc_tools")
    code = "import sys; from grpc_tools import protoc; sys.exit(protoc.main(sys.argv))"
    run_python(code, f"-I{ROOT}/proto", f"--descriptor_set_out={tmp_path}/schema", "prefetch.proto")
    assert (tmp_path / "schema").read_bytes() == (ROOT / "prefetch/proto/schema.binpb").read_bytes()


def test_the_schema_loads_beside_a_programs_own_caffe_messages():
    code = """if True:
        from google.protobuf import descriptor_pb2, descriptor_pool
        for package in ("caffe", "prefetch"):
            file = descriptor_pb2.FileDescriptorProto(name=package + ".proto", package=package)
            file.message_type.add(name="Datum")
            descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
        from prefetch import proto
        print(proto.Datum.FromString(bytes.fromhex("08011001180222020aff2803")).label)
    """
    assert run_python(code).stdout == "3\n"
