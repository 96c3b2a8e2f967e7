"""Downloads from a local HTTP server that reproduces the mirrors' layouts."""

import gzip
import hashlib
import io
import json
import shutil
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import redomain
from helpers import COLOURS, SHAPES, TINY_SETTINGS, read_parquet_header
from redomain.artifacts.hashing import compute_digest
from redomain.data import benchmarks
from redomain.data.benchmarks import Benchmark, Mirror
from redomain.data.scan import scan_data


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.ranges.append(self.headers["Range"])
        if (body := self.server.files.get(self.path)) is None:
            return self.send_error(404)
        if isinstance(body, int):
            return self.send_error(body)
        start = int(((self.server.honours_range and self.headers["Range"]) or "bytes=0-")[6:-1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(body) - start)
        self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.end_headers()
        is_truncated = len(self.server.ranges) <= self.server.cut_request_count
        self.wfile.write(body[start : self.server.cut_at if is_truncated else None])
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve_mirrors(monkeypatch):
    """Register benchmark `shapes` with one mirror per response body. None returns 404."""
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.ranges, server.cut_at = [], None
    server.honours_range, server.cut_request_count = True, 1000
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def set_mirrors(*bodies, sha256=None):
        server.files = {f"/{index}": body for index, body in enumerate(bodies)}
        urls = [f"http://127.0.0.1:{server.server_port}{path}" for path in server.files]
        mirrors = tuple(Mirror(url, sha256) for url in urls)
        benchmark = Benchmark("shapes", dict.fromkeys(COLOURS, 30), 3, mirrors, SHAPES)
        server.address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(benchmarks.BENCHMARKS, "shapes", benchmark)
        return server

    yield set_mirrors
    server.shutdown()


def build_archive(
    images, tmp_path, archive_format="zip", inner_path="repository-abc/SHAPES", omitted_path=None
):
    directory = shutil.copytree(images, tmp_path / "packed" / inner_path)
    if omitted_path:
        (directory / omitted_path).unlink()
    return Path(
        shutil.make_archive(tmp_path / "archive", archive_format, tmp_path / "packed")
    ).read_bytes()


@pytest.mark.parametrize(
    ("archive_format", "inner_path"), [("zip", "repository/SHAPES"), ("gztar", "kfold")]
)
def test_download_falls_back_after_dead_and_corrupt_mirrors(
    serve_mirrors, images, tmp_path, archive_format, inner_path
):
    content = build_archive(images, tmp_path, archive_format, inner_path)
    serve_mirrors(None, b"<html>Quota exceeded</html>", content[: len(content) // 2], content)
    assert (
        scan_data(redomain.download("shapes", tmp_path / "data")).samples
        == scan_data(images).samples
    )
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["shapes"]


def test_download_reads_hugging_face_parquet(serve_mirrors, images, tmp_path):
    rows = [
        {
            "image": {"bytes": (images / row.path).read_bytes(), "path": Path(row.path).name},
            "domain": row.domain,
            "label": SHAPES.index(row.class_name),
        }
        for row in scan_data(images).samples
    ]
    body = pd.DataFrame(rows).to_parquet()
    serve_mirrors(body, sha256=hashlib.sha256(body).hexdigest())
    assert scan_data(redomain.download("shapes", tmp_path)).samples == scan_data(images).samples


def test_wrong_count_or_checksum_leaves_no_dataset(serve_mirrors, images, tmp_path):
    incomplete_archive = build_archive(images, tmp_path, omitted_path="red/bar/0.png")
    for sha256, message in [(None, "red has 29 images, not 30"), ("0" * 64, "checksum is wrong")]:
        serve_mirrors(incomplete_archive, sha256=sha256)
        with pytest.raises(redomain.RedomainError, match=f"{message}.*--from FILE"):
            redomain.download("shapes", tmp_path / "data")
        assert not (tmp_path / "data/shapes").exists()


def test_interrupted_transfer_resumes(serve_mirrors, images, tmp_path):
    padding = bytes(2_000_000)  # a zip may follow other data
    server = serve_mirrors(padding + build_archive(images, tmp_path))
    server.cut_at = 1_500_000
    with pytest.raises(redomain.RedomainError, match="transfer failed"):
        redomain.download("shapes", tmp_path / "data")
    server.cut_at = None
    assert (
        scan_data(redomain.download("shapes", tmp_path / "data")).samples
        == scan_data(images).samples
    )
    assert int(server.ranges[-1][6:-1]) > 1_000_000


def test_local_archive_is_used_and_preserved(serve_mirrors, images, tmp_path):
    server, _ = serve_mirrors(None), build_archive(images, tmp_path)
    redomain.download("shapes", tmp_path / "data", tmp_path / "archive.zip")
    assert (tmp_path / "archive.zip").exists()
    assert server.ranges == []


def test_tar_path_traversal_is_rejected(serve_mirrors, tmp_path):
    body = io.BytesIO()
    with tarfile.open(fileobj=body, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("../../../escaped"))
    serve_mirrors(body.getvalue())
    with pytest.raises(redomain.RedomainError, match="an unsafe archive"):
        redomain.download("shapes", tmp_path / "data")
    assert not list(tmp_path.rglob("escaped"))


def test_download_error_lists_mirror_failures_and_manual_destination(
    serve_mirrors, images, tmp_path
):
    page = b"<!DOCTYPE html><title>Google Drive - Quota exceeded</title>"
    serve_mirrors(
        None, page, 429, build_archive(images, tmp_path, "gztar")[:9000], b"<html>Sign in</html>"
    )
    failure_pattern = "/0: a dead link.*/1: a quota.*/2: a quota.*/3: a corrupt.*/4: a web page"
    with pytest.raises(
        redomain.RedomainError, match=f"{failure_pattern}.*unpack it as {tmp_path}/data/shapes"
    ):
        redomain.download("shapes", tmp_path / "data")


def test_zip_path_traversal_is_contained(serve_mirrors, tmp_path):
    with zipfile.ZipFile(body := io.BytesIO(), "w") as zip_file:
        zip_file.writestr("../../../escaped", "")
        zip_file.writestr(str(tmp_path / "escaped"), "")
    serve_mirrors(body.getvalue())
    with pytest.raises(redomain.RedomainError, match="other data"):
        redomain.download("shapes", tmp_path / "data")
    assert not list(tmp_path.rglob("escaped"))


@pytest.fixture
def shrink_benchmark(monkeypatch):
    """Patch an entry of BENCHMARKS to expect 3 classes and 30 images per domain."""

    def patch_benchmark(name, **changes):
        original = benchmarks.BENCHMARKS[name]
        overrides = {
            "images_per_domain": dict.fromkeys(original.images_per_domain, 30),
            "classes": 3,
        }
        monkeypatch.setitem(benchmarks.BENCHMARKS, name, replace(original, **overrides | changes))
        return list(original.images_per_domain)

    return patch_benchmark


def copy_images(images, root, domains, get_subdirectory=lambda index: ""):
    for domain in domains:
        for file in (images / "red").rglob("*.png"):
            (
                directory := root / domain / get_subdirectory(int(file.stem)) / file.parent.name
            ).mkdir(parents=True, exist_ok=True)
            (directory / file.name).write_bytes(file.read_bytes() + domain.encode())
    return root


def get_split_name(index):
    return "val" if index < 3 else "train"


@pytest.mark.parametrize(
    ("name", "directory", "domains", "get_subdirectory"),
    [
        ("vlcs", "VLCS", "Caltech101,LabelMe,SUN09,VOC2007", lambda index: ""),
        (
            "vlcs",
            "VLCS",
            "CALTECH,LABELME,SUN,PASCAL",
            lambda n: ["train", "crossval", "test"][n % 3],
        ),
        ("office_home", "office_home", "Art,Clipart,Product,Real_World", lambda index: ""),
        ("office_home", "office_home_dg", "art,clipart,product,real_world", get_split_name),
        ("digits_dg", "digits_dg", "mnist,mnist_m,svhn,syn", get_split_name),
        ("pacs", "pacs/images", "art_painting,cartoon,photo,sketch", lambda index: ""),
    ],
)
def test_domainbed_and_dassl_layouts_download_and_load_in_place(
    serve_mirrors, shrink_benchmark, images, tmp_path, name, directory, domains, get_subdirectory
):
    root = copy_images(
        images, tmp_path / "theirs" / directory, domains.split(","), get_subdirectory
    )
    if (root / "SUN").exists():
        shutil.copytree(root / "SUN/train", root / "SUN/full")
    server = serve_mirrors(
        Path(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "theirs")).read_bytes()
    )
    canonical_domains = shrink_benchmark(name, mirrors=(Mirror(f"{server.address}/0"),))
    settings = {"data_dir": tmp_path / "theirs", "split.rule": "domainbed"}
    in_place = pd.read_parquet(
        redomain.split(name, tmp_path / "split", canonical_domains[3], 0, settings)
    )
    assert server.ranges == []
    assert in_place["domain"].value_counts().to_dict() == dict.fromkeys(canonical_domains, 30)
    canonical_copy = copy_images(images, tmp_path / "plain", canonical_domains)
    for copy in (canonical_copy, redomain.download(name, tmp_path / "data")):
        roles = pd.read_parquet(
            redomain.split(
                copy, tmp_path / "split", canonical_domains[3], 0, settings, overwrite=True
            )
        )
        assert roles["role"].equals(in_place["role"])


def test_local_directory_is_linked_and_incomplete_dataset_is_rejected(
    shrink_benchmark, images, tmp_path
):
    root = copy_images(images, tmp_path / "mine", shrink_benchmark("vlcs"))
    assert redomain.download("VLCS", tmp_path / "data", root).resolve() == root
    (root / "SUN09/bar/0.png").unlink()
    with pytest.raises(redomain.RedomainError, match="SUN09 has 29 images, not 30"):
        redomain.prepare("vlcs", tmp_path / "out", {"data_dir": tmp_path / "data"})


def test_truncated_benchmark_images_are_decoded_as_in_domainbed(shrink_benchmark, images, tmp_path):
    root = copy_images(images, tmp_path / "mine", shrink_benchmark("vlcs"))
    (root / "SUN09/bar/0.png").write_bytes((images / "red/bar/0.png").read_bytes()[:-900])
    assert (
        read_parquet_header(
            redomain.prepare(root, tmp_path / "out", TINY_SETTINGS) / "samples.parquet"
        )["skipped"]
        == {}
    )


def test_official_split_selects_listed_validation_images(
    serve_mirrors, shrink_benchmark, images, tmp_path
):
    def get_validation_paths(data, target):
        settings = {"split.rule": "official", "data_dir": tmp_path / "data"}
        rows = pd.read_parquet(
            redomain.split(data, tmp_path / f"without {target}", target, 0, settings)
        )
        assert rows["role"].eq("test").sum() == 30
        return rows["path"][rows["role"] == "val"].tolist()

    digits = copy_images(images, tmp_path / "digits", shrink_benchmark("digits_dg"), get_split_name)
    assert [path.split("/")[1] for path in get_validation_paths(digits, "syn")] == ["val"] * 27

    server, domains = serve_mirrors(), shrink_benchmark("pacs")
    listed_paths = [f"{domain}/disc/7.png" for domain in domains]
    shrink_benchmark(
        "pacs", lists=f"{server.address}/{{domain}}", lists_digest=compute_digest(listed_paths)
    )
    pacs = copy_images(images, tmp_path / "PACS", domains)
    with pytest.raises(redomain.RedomainError, match=r"sketch_crossval_kfold.txt in .*pacs-splits"):
        get_validation_paths(pacs, "sketch")
    server.files = {f"/{domain}": f"{domain}/disc/7.png 2\r\n".encode() for domain in domains}
    assert get_validation_paths(pacs, "sketch") == listed_paths[:3]
    server.files = {}
    assert get_validation_paths(pacs, "sketch") == listed_paths[:3]


def test_download_reads_hugging_face_shard_listing(
    serve_mirrors, shrink_benchmark, images, tmp_path
):
    server, metadata = serve_mirrors(), {"info": {"features": {"label": {"names": SHAPES[::-1]}}}}
    listing, tree = [], "/api/datasets/o/n/tree/abc/data"
    for index, domain in enumerate(
        shrink_benchmark("office_home", mirrors=(Mirror(server.address + tree),))
    ):
        rows = [
            {"image": {"bytes": file.read_bytes(), "path": None}, "domain": domain}
            | {"label": SHAPES[::-1].index(file.parent.name)}
            for file in (images / "red").rglob("*.png")
        ]
        pq.write_table(
            pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps(metadata)}),
            tmp_path / "shard",
        )
        server.files[f"/datasets/o/n/resolve/abc/data/{index}"] = body = (
            tmp_path / "shard"
        ).read_bytes()
        listing.append({"path": f"data/{index}", "lfs": {"oid": hashlib.sha256(body).hexdigest()}})
    server.files[tree] = json.dumps(listing).encode()
    samples = scan_data(redomain.download("Office-Home", tmp_path / "data")).samples_by_domain[
        "Real World"
    ]
    expected = {(row.class_name, row.sha256) for row in scan_data(images).samples_by_domain["red"]}
    assert {(row.class_name, row.sha256) for row in samples} == expected


def test_terra_incognita_images_are_organised_by_annotations(
    serve_mirrors, shrink_benchmark, images, tmp_path
):
    observations = [
        (location, species) for location in (38, 43, 46, "100", 7) for species in (1, 2, 3, 4)
    ]
    coco = {
        "categories": [
            {"id": i, "name": n} for i, n in enumerate(["cat", "dog", "empty", "car"], 1)
        ],
        "images": [
            {"id": i, "file_name": f"{i}.jpg", "location": p}
            for i, (p, _) in enumerate(observations)
        ],
        "annotations": [{"image_id": i, "category_id": s} for i, (_, s) in enumerate(observations)],
    }
    with zipfile.ZipFile(image_archive := io.BytesIO(), "w") as zip_file:
        for index in range(len(observations)):
            zip_file.write(images / "red/bar/0.png", f"eccv_18_all_images_sm/{index}.jpg")
    with zipfile.ZipFile(annotation_archive := io.BytesIO(), "w") as zip_file:
        zip_file.writestr("caltech_images.json", json.dumps(coco))
    server = serve_mirrors(image_archive.getvalue(), None, annotation_archive.getvalue())
    mirrors = tuple(
        Mirror(f"{server.address}/0", annotations=f"{server.address}/{n}") for n in (1, 2)
    )
    domains = benchmarks.BENCHMARKS["terra_incognita"].images_per_domain
    shrink_benchmark(
        "terra_incognita", mirrors=mirrors, valid_image_counts=(12,), images_per_domain=domains
    )
    samples = scan_data(redomain.download("terra_incognita", tmp_path)).samples
    assert [row.path for row in samples[:3]] == [
        f"location_100/{n}.jpg" for n in ("cat/12", "dog/13", "empty/14")
    ]
    assert len(server.ranges) == 3  # the image archive was requested once


@pytest.mark.parametrize("honours_range", [True, False])
def test_download_retries_after_dropped_connection(serve_mirrors, images, tmp_path, honours_range):
    # Padded, since gdown writes whole chunks of 512 KiB.
    server = serve_mirrors(build_archive(images, tmp_path, "tar") + bytes(2**21))
    server.cut_at, server.cut_request_count, server.honours_range = 2**20, 1, honours_range
    assert (
        scan_data(redomain.download("shapes", tmp_path / "data")).samples
        == scan_data(images).samples
    )
    assert "bytes=1048576-" in server.ranges


def test_domain_net_joins_its_archives_and_omits_listed_duplicates(
    serve_mirrors, shrink_benchmark, images, tmp_path
):
    original = benchmarks.BENCHMARKS["domain_net"]
    bodies = []
    for domain in original.images_per_domain:
        with zipfile.ZipFile(body := io.BytesIO(), "w") as zip_file:
            for path in (f"{shape}/{index}.png" for shape in SHAPES for index in (0, 1)):
                zip_file.write(images / "red" / path, f"{domain}/{path}")
        bodies.append(body.getvalue())
    server = serve_mirrors(*bodies, b"real/bar/1.png\r\nsketch/ring/absent.png\n")
    first, *parts, exclusions = (server.address + path for path in server.files)
    shrink_benchmark(
        "domain_net",
        mirrors=(Mirror(first, parts=tuple(parts), exclusions=exclusions),),
        valid_image_counts=(35,),
        images_per_domain=original.images_per_domain,
    )
    paths = {row.path for row in scan_data(redomain.download("DomainNet", tmp_path)).samples}
    assert len(paths) == 35
    assert "real/bar/1.png" not in paths


def test_colored_mnist_has_noisy_labels_and_a_colour_shortcut(serve_mirrors, monkeypatch, tmp_path):
    def encode_idx(array):
        shape = np.array(array.shape, ">u4").tobytes()
        return gzip.compress(bytes([0, 0, 8, array.ndim]) + shape + array.tobytes())

    digit_sets = [np.arange(count, dtype=np.uint8) % 10 for count in (200, 1000)]
    # Each image has one grey level, from which its digit can be recovered.
    bodies = [encode_idx(digits) for digits in digit_sets] + [
        encode_idx(np.tile(100 + digits[:, None, None], (1, 28, 28))) for digits in digit_sets
    ]
    server = serve_mirrors(*bodies)
    first, *parts = (server.address + path for path in server.files)
    original = benchmarks.BENCHMARKS["colored_mnist"]
    counts = dict.fromkeys(original.images_per_domain, 400)
    mirrors = (Mirror(first, parts=tuple(parts)),)
    benchmark = replace(original, images_per_domain=counts, mirrors=mirrors)
    monkeypatch.setitem(benchmarks.BENCHMARKS, "colored_mnist", benchmark)

    root = redomain.download("colored_mnist", tmp_path)
    for domain, expected in {"plus_90": 0.9, "plus_80": 0.8, "minus_90": 0.1}.items():
        files = list(root.glob(f"{domain}/*/*.png"))
        colours = np.array([np.array(Image.open(file))[0, 0] for file in files])
        is_low = np.array([file.parent.name == "0_to_4" for file in files])
        assert np.mean((colours.max(1) < 105) == is_low) == pytest.approx(0.75, abs=0.06)
        assert np.mean(colours.argmax(1) == is_low) == pytest.approx(expected, abs=0.06)

    server.files["/3"] = bodies[3][:-20]
    with pytest.raises(redomain.RedomainError, match="not a complete gzipped IDX file"):
        redomain.download("colored_mnist", tmp_path / "truncated")
    with pytest.raises(redomain.RedomainError, match="needs its file of labels"):
        redomain.download("colored_mnist", tmp_path / "partial", [first, *parts[:2]])
