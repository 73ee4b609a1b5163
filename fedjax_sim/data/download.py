"""The addresses of the published data sets, and downloading them into the cache."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pooch
import requests

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.data.disk import download_folder


@dataclass(frozen=True)
class RemoteFile:
    """A published file. `sha256` is set only where a checksum has been published."""

    url: str
    sha256: str | None = None
    name: str | None = None  # where the address does not end in it

    @property
    def file_name(self) -> str:
        return self.name or self.url.rsplit("/", 1)[1]


def _drive(file_id: str, name: str, sha256: str | None = None) -> RemoteFile:
    url = f"https://drive.usercontent.google.com/download?id={file_id}&export=download&confirm=t"
    return RemoteFile(url, sha256, name)


def _idx(folder: str, *checksums: str) -> tuple[RemoteFile, ...]:
    names = [f"{p}-{kind}" for p in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
    return tuple(
        RemoteFile(f"{folder}/{n}-ubyte.gz", c) for n, c in zip(names, checksums, strict=True)
    )


def _train_and_test(folder: str) -> tuple[RemoteFile, ...]:
    return tuple(
        RemoteFile(f"{folder}/{part}-00000-of-00001.parquet") for part in ("train", "test")
    )


_HUB = "https://huggingface.co/datasets"
_TFF = "https://storage.googleapis.com/tff-datasets-public"
_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"

# For each data set, its sources in the order to try them. A source is all the files it needs.
SOURCES: dict[str, dict[str, tuple[RemoteFile, ...]]] = {
    "femnist": {
        "huggingface": (
            RemoteFile(
                f"{_HUB}/flwrlabs/femnist/resolve/df739a2b09df2b5cc1ec93107659b9a9a8566487"
                "/data/train-00000-of-00001.parquet",
                "cdb389c8d41d5facab79a4a8d452724c30d9c629a1c1e0b1e9ae9de2c633522b",
            ),
        ),
        "tff": (
            RemoteFile(
                f"{_TFF}/fed_emnist.tar.bz2",
                "fe1ed5a502cea3a952eb105920bff8cffb32836b5173cb18a57a32c3606f3ea0",
            ),
        ),
    },
    "shakespeare": {
        "mit": (
            RemoteFile(
                "https://ocw.mit.edu/ans7870/6/6.006/s08/lecturenotes/files/t8.shakespeare.txt"
            ),
        ),
        "gutenberg": (RemoteFile("https://www.gutenberg.org/files/100/old/old/1994-01-100.zip"),),
    },
    "sent140": {
        "stanford": (
            RemoteFile(
                "https://cs.stanford.edu/people/alecmgo/trainingandtestdata.zip",
                "004a3772c8a7ff9bbfeb875880f47f0679d93fc63e5cf9cff72d54a8a6162e57",
            ),
        ),
        "huggingface": (
            RemoteFile(
                f"{_HUB}/stanfordnlp/sentiment140/resolve/refs%2Fconvert%2Fparquet/sentiment140"
                "/train/0000.parquet"
            ),
        ),
    },
    "celeba": {
        "cuhk": (
            _drive(
                "1_ee_0u7vcNLOfNLegJRHmolfH5ICW-XS",
                "identity_CelebA.txt",
                "c6143857c3e2630ac2da9f782e9c1232e5e59be993a9d44e8a7916c78a6158c0",
            ),
            _drive(
                "0B7EVK8r0v71pblRyaVFSWGxPY0U",
                "list_attr_celeba.txt",
                "f0e5da289d5ccf75ffe8811132694922b60f2af59256ed362afa03fefba324d0",
            ),
            _drive(
                "0B7EVK8r0v71pZjFTYXZWM3FlRnM",
                "img_align_celeba.zip",
                "46fb89443c578308acf364d7d379fe1b9efb793042c0af734b6112e4fd3a8c74",
            ),
        ),
        "huggingface": tuple(
            RemoteFile(
                f"{_HUB}/flwrlabs/celeba/resolve/main/img_align+identity+attr"
                f"/{part}-{index:05}-of-{count:05}.parquet"
            )
            for part, count in (("train", 19), ("valid", 3), ("test", 3))
            for index in range(count)
        ),
    },
    "reddit": {"leaf": (_drive("1ISzp69JmaIJqBpQCX-JJ8-kVyUns8M7o", "reddit_subsampled.zip"),)},
    "mnist": {
        "cvdf": _idx(
            "https://storage.googleapis.com/cvdf-datasets/mnist",
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        )
    },
    "fashion_mnist": {
        "zalando": _idx(
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        )
    },
    "cifar10": {
        "huggingface": _train_and_test(f"{_HUB}/uoft-cs/cifar10/resolve/main/plain_text"),
        "toronto": (
            RemoteFile(
                "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
            ),
        ),
    },
    "cifar100": {
        "huggingface": _train_and_test(f"{_HUB}/uoft-cs/cifar100/resolve/main/cifar100"),
        "toronto": (
            RemoteFile(
                "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
                "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
            ),
        ),
    },
    "adult": {
        "uci": (RemoteFile(f"{_UCI}/adult/adult.data"), RemoteFile(f"{_UCI}/adult/adult.test"))
    },
    "heart": {
        "uci": tuple(
            RemoteFile(f"{_UCI}/heart-disease/processed.{hospital}.data")
            for hospital in ("cleveland", "hungarian", "switzerland", "va")
        )
    },
    "spoken_digits": {
        "github": (
            RemoteFile(
                "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/refs/tags"
                "/v1.0.10.tar.gz"
            ),
        )
    },
}


# The sources that are downloaded only when `--download_from` names them, each with the reason.
ON_REQUEST = {
    ("femnist", "tff"): "has only 3,400 of the 3,597 writers",
    ("sent140", "huggingface"): "lacks the 498 test tweets",
    ("celeba", "huggingface"): "is 11.7 GB",
}
_WAITS = (1, 3, 9)  # seconds before each further try


def fetch(dataset: str, source: str | None = None) -> tuple[Path, list[str]]:
    """Downloads `dataset` unless it is cached. Returns its file or its folder of files, and notes.

    Without a `source`, those that are already in the cache come first, and then the others in
    order, but for those that are only had on request.
    """
    root, sources = download_folder(dataset, source), SOURCES[dataset]

    def is_absent(name: str) -> bool:
        return not all((root / name / remote.file_name).exists() for remote in sources[name])

    if source is not None:
        check_choice(f"source of {dataset}", source, sources)
    held_back = [name for name in sources if (dataset, name) in ON_REQUEST and is_absent(name)]
    usual = sorted((name for name in sources if name not in held_back), key=is_absent)
    failures = []
    for name in [source] if source else usual:
        remotes, folder = sources[name], root / name
        if cause := next(filter(None, (_retrieve(one, folder) for one in remotes)), None):
            wanted = "".join(f"\n    {file.file_name} from {file.url}" for file in remotes)
            failures.append(f"  into {folder} (it failed with: {cause}):{wanted}")
            continue
        path = folder if len(remotes) > 1 else folder / remotes[0].file_name
        first = next(iter(sources))
        if name in (first, source):
            return path, []
        how = ON_REQUEST.get((dataset, name), "may hold its examples in another order")
        return path, [
            f"This is the {name} copy of {dataset}, which {how}. For the usual copy, give "
            f"--download_from={first}."
        ]
    offers = [
        f"\nOr give --download_from={name}, for a copy that {ON_REQUEST[dataset, name]}."
        for name in held_back
        if not source
    ]
    raise UsageError(
        f"Could not download {dataset}. Give a copy with --data, or fetch these files yourself\n"
        + "\nor these\n".join(failures)
        + "".join(offers)
    )


def _retrieve(remote: RemoteFile, folder: Path) -> str | None:
    """Gets a file, with further tries after a failure that may pass. Returns why it could not."""
    known_hash = remote.sha256 and f"sha256:{remote.sha256}"
    for wait in (0, *_WAITS):
        time.sleep(wait)
        try:
            pooch.retrieve(remote.url, known_hash, remote.file_name, folder, None, _download)
        except requests.RequestException as error:
            status = None if error.response is None else error.response.status_code
            cause = f"HTTP {status}" if status else type(error).__name__
            if status and status < 500 and status not in (408, 429):
                break
        except OSError as error:
            return error.strerror or type(error).__name__
        except ValueError as error:
            return str(error).split(". ")[0]
        else:
            return None
    return cause


def _download(url: str, target: str, registry: Any) -> None:
    pooch.HTTPDownloader(progressbar=True, chunk_size=2**16)(url, target, registry)
    # A login or quota page comes with status 200, and without a checksum it would be kept.
    with open(target, "rb") as file:
        if file.read(64).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise ValueError("the server sent a web page instead of the file")
