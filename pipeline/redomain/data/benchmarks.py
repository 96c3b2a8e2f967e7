"""The benchmark registry, and resolution of a DATA argument to a path."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from redomain.errors import RedomainError, format_truncated_list
from redomain.utils.filesystem import PathLike


@dataclass(frozen=True)
class Mirror:
    """A download source for a benchmark."""

    url: str  # an archive, or a directory of parquet files in Hugging Face's API
    sha256: str | None = None
    annotations: str | None = None  # URL of an archive of annotations for the images at `url`
    parts: tuple[str, ...] = ()  # URLs of the other files that form one copy with `url`
    exclusions: str | None = None  # URL of a text file with a line per image to delete


@dataclass(frozen=True)
class Benchmark:
    """A named dataset: its expected image and class counts, and its mirrors."""

    name: str
    images_per_domain: Mapping[str, int | None]
    classes: int
    mirrors: tuple[Mirror, ...] = ()
    class_names: tuple[str, ...] = ()  # set only if a mirror needs them
    valid_image_counts: tuple[int, ...] = ()  # the totals, if they depend on the version
    aliases: Mapping[str, str] = field(default_factory=dict)  # alternative domain names
    directory_aliases: tuple[str, ...] = ()  # alternative names of the root directory
    lists: str | None = None  # URL template of the official validation list of a {domain}
    lists_digest: str | None = None

    def normalise_domain_name(self, name: str | None) -> str | None:
        """Return the canonical name of the domain `name`, or None if it is not a known domain."""
        canonical_names = {normalise_name(domain): domain for domain in self.images_per_domain}
        return (canonical_names | dict(self.aliases)).get(normalise_name(name or ""))

    def get_validation_error(
        self, image_counts: Mapping[str | None, int], class_count: int
    ) -> str | None:
        """Describe how the counts differ from a complete copy's, or return None if they match."""
        actual_counts = {
            self.normalise_domain_name(name): count for name, count in image_counts.items()
        }
        if (
            len(actual_counts) != len(image_counts)
            or actual_counts.keys() != self.images_per_domain.keys()
        ):
            names = format_truncated_list((name or "none" for name in image_counts), 6)
            return f"its domains are {names}, not {', '.join(self.images_per_domain)}"
        for domain, expected in self.images_per_domain.items():
            if expected not in (None, actual_counts[domain]):
                return f"{domain} has {actual_counts[domain]:,} images, not {expected:,}"
        if (
            self.valid_image_counts
            and (total := sum(actual_counts.values())) not in self.valid_image_counts
        ):
            expected_totals = " or ".join(f"{count:,}" for count in self.valid_image_counts)
            return f"it has {total:,} images, not {expected_totals}"
        if class_count != self.classes:
            return f"it has {class_count} classes, not {self.classes}"
        return None


def _build_google_drive_mirrors(*file_ids: str) -> tuple[Mirror, ...]:
    return tuple(Mirror(f"https://drive.google.com/uc?id={file_id}") for file_id in file_ids)


_LILA_URL = "https://storage.googleapis.com/public-datasets-lila/caltechcameratraps"
_DOMAIN_NET_URLS = [
    f"http://csr.bu.edu/ftp/visda/2019/multi-source/{name}.zip"
    for name in (
        *("groundtruth/clipart", "infograph", "groundtruth/painting"),
        *("quickdraw", "real", "sketch"),
    )
]
_MNIST_URLS = [
    f"https://ossci-datasets.s3.amazonaws.com/mnist/{subset}-{content}-ubyte.gz"
    for subset in ("train", "t10k")
    for content in ("images-idx3", "labels-idx1")
]
_BENCHMARK_DEFINITIONS = (
    Benchmark("demo", {"chalk": 450, "ink": 449, "neon": 449, "stripes": 449}, 10),
    Benchmark(
        "pacs",
        {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929},
        7,
        (
            Mirror(
                "https://github.com/MachineLearning2020/Homework3-PACS/archive/"
                "d586a6cf3db84896fb6cc465c7bf51bdaf6d65d8.zip"
            ),
            Mirror(
                "https://huggingface.co/datasets/flwrlabs/pacs/resolve/"
                "394113073258ead631f617d2e13bb377c0715c4b/data/train-00000-of-00001.parquet",
                "4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
            ),
            *_build_google_drive_mirrors(
                "1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd", "1m4X4fROCCXMO0lRLrr6Zz9Vb3974NWhE"
            ),
        ),
        class_names=("dog", "elephant", "giraffe", "guitar", "horse", "house", "person"),
        lists="https://raw.githubusercontent.com/DeLightCMU/RSC/"
        "8295dc7cecab11320ba8018363187dee956c7e87/"
        "Domain_Generalization/data/correct_txt_lists/{domain}_crossval_kfold.txt",
        lists_digest="f94eec337bde",
    ),
    Benchmark(
        "vlcs",
        {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376},
        5,
        _build_google_drive_mirrors(
            "1skwblH1_okBwxWxmRsp9_qi15hyPpxg8", "1r0WL5DDqKfSPp9E3tRENwHaXNs1olLZd"
        ),
        aliases={"caltech": "Caltech101", "sun": "SUN09", "pascal": "VOC2007"},
    ),
    Benchmark(
        "office_home",
        {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real World": 4357},
        65,
        (
            Mirror(
                "https://huggingface.co/api/datasets/flwrlabs/office-home/tree/"
                "d430d44779e929b335be368ab3456484e5de36bb/data"
            ),
            *_build_google_drive_mirrors(
                "1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC", "1gkbf_KaxoBws-GWT3XIPZ7BnkqbAxIFa"
            ),
        ),
        aliases={"real": "Real World"},
        directory_aliases=("office_home_dg", "OfficeHomeDataset_10072016"),
    ),
    Benchmark(
        "terra_incognita",
        dict.fromkeys(("location_100", "location_38", "location_43", "location_46")),
        10,
        tuple(
            Mirror(f"{_LILA_URL}/eccv_18_all_images_sm.tar.gz", annotations=f"{_LILA_URL}/{path}")
            for path in ("labels/caltech_camera_traps.json.zip", "eccv_18_annotations.tar.gz")
        ),
        class_names=(
            *("bird", "bobcat", "cat", "coyote", "dog"),
            *("empty", "opossum", "rabbit", "raccoon", "squirrel"),
        ),
        valid_image_counts=(24_330, 24_788),
    ),
    Benchmark(
        "digits_dg",
        dict.fromkeys(("mnist", "mnist_m", "svhn", "syn"), 6000),
        10,
        _build_google_drive_mirrors("15V7EsHfCcfbKgsDmzQKj_DfXt_XYp_P7"),
    ),
    Benchmark(
        "domain_net",
        dict.fromkeys(("clipart", "infograph", "painting", "quickdraw", "real", "sketch")),
        345,
        (
            Mirror(
                _DOMAIN_NET_URLS[0],
                parts=tuple(_DOMAIN_NET_URLS[1:]),
                exclusions="https://raw.githubusercontent.com/facebookresearch/DomainBed/"
                "b93c22a1cfc3b2428398272c1a116c8de1f4139e/domainbed/misc/domain_net_duplicates.txt",
            ),
        ),
        valid_image_counts=(586_575, 596_006),  # without and with the 9,431 listed duplicates
    ),
    Benchmark(
        "colored_mnist",
        {"plus_90": 23_334, "plus_80": 23_333, "minus_90": 23_333},
        2,
        (Mirror(_MNIST_URLS[0], parts=tuple(_MNIST_URLS[1:])),),
    ),
)
BENCHMARKS = {benchmark.name: benchmark for benchmark in _BENCHMARK_DEFINITIONS}


def normalise_name(name: str) -> str:
    """Lowercase `name` and remove separators: `Real World` and `Real_World` give `realworld`."""
    return re.sub(r"[-_ ]", "", name.lower())


def find_benchmark(name: str) -> Benchmark | None:
    """Return the benchmark called `name`, ignoring case and separators, or None."""
    for benchmark in BENCHMARKS.values():
        if normalise_name(benchmark.name) == normalise_name(name):
            return benchmark
    return None


def to_data_setting(data: PathLike) -> str:
    """Convert a DATA argument to the setting `data`. An existing path overrides a benchmark."""
    path = Path(data).expanduser()
    return str(path.absolute()) if path.exists() else str(data)


def get_benchmark_directory(benchmark: Benchmark, data_dir: PathLike) -> Path:
    """Return the benchmark's directory in `data_dir`, which may not exist yet.

    An existing copy under DomainBed's or Dassl's name is used if the default directory is absent.
    """
    root = Path(data_dir).expanduser()
    names = {*map(normalise_name, (benchmark.name, *benchmark.directory_aliases))}
    copies = (path for path in sorted(root.glob("*/")) if normalise_name(path.name) in names)
    default_directory = root / benchmark.name
    return default_directory if default_directory.exists() else next(copies, default_directory)


def locate_data(
    data: str, data_dir: PathLike = "data", directory: Path = Path()
) -> tuple[Path, Benchmark | None]:
    """Resolve the setting `data`. It and `data_dir` may be relative to `directory`.

    Returns:
        The path, and the benchmark that `data` names, if any. A benchmark's path does not exist
        until it is downloaded.

    Raises:
        RedomainError: `data` is neither a benchmark name nor an existing path.
    """
    path, benchmark = directory / Path(data).expanduser(), find_benchmark(data)
    if benchmark and (data in BENCHMARKS or not path.exists()):
        return get_benchmark_directory(
            benchmark, directory / Path(data_dir).expanduser()
        ), benchmark
    if not path.exists():
        raise RedomainError(
            f"There is no directory or manifest {data!r}. Give a directory of domain/class/image, "
            f"a CSV or parquet manifest, or one of: {', '.join(BENCHMARKS)}."
        )
    return path, None
