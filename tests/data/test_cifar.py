import functools
import hashlib
import http.server
import pickle
import shutil
import socket
import struct
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

from exgrad_jax.data import download
from exgrad_jax.data.sources import load_dataset
from tests.data.samples import noise

IMAGES = noise(350, 32, 32, 3)
ROWS = np.concatenate([IMAGES[..., channel].reshape(350, 1024) for channel in range(3)], axis=1)


def python2_pickle(rows, key, labels):
    """A batch in the opcodes that Python 2 and NumPy 1 write."""

    def text(content):
        return b"T" + struct.pack("<i", len(content)) + content

    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
    array += struct.pack("<cHcHc", b"M", len(rows), b"M", 3072, b"\x86")
    array += b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89"
    listed = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + text(rows.tobytes()) + b"tb" + text(key.encode()) + listed + b"u."


def write_cifar(root, classes=10, form="binary"):
    """300 training and 50 test images, of class i mod `classes`. Returns the folder."""
    folder = root / f"cifar-{classes}-{form}"
    folder.mkdir(parents=True)
    labels, names, fine = np.arange(350) % classes, [f"c{i}" for i in range(classes)], classes == 100
    parts = {"train": slice(300)} if fine else {f"data_batch_{i + 1}": slice(60 * i, 60 * i + 60) for i in range(5)}
    for name, part in (parts | {"test" if fine else "test_batch": slice(300, 350)}).items():
        key = "fine_labels" if fine else "labels"
        if form == "binary":
            columns = [labels[part] // 5] * fine + [labels[part], ROWS[part]]
            (folder / f"{name}.bin").write_bytes(np.column_stack(columns).astype(np.uint8).tobytes())
        elif form == "python":
            (folder / name).write_bytes(python2_pickle(ROWS[part], key, labels[part]))
        else:
            (folder / name).write_bytes(pickle.dumps({"data": ROWS[part], key: labels[part].tolist()}, 4))
    if form == "binary":
        (folder / ("fine_label_names.txt" if fine else "batches.meta.txt")).write_text("\n".join(names) + "\n\n")
    else:
        meta = {"fine_label_names" if fine else "label_names": names}
        (folder / ("meta" if fine else "batches.meta")).write_bytes(pickle.dumps(meta, 2))
    return folder


def pack(folder, root):
    root.mkdir(exist_ok=True)
    with tarfile.open(path := root / f"{folder.name}.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(folder, folder.name)
    return path


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("form", ["binary", "python", "saved-again"])
def test_every_form_gives_the_same_images(tmp_path, classes, form):
    folder = write_cifar(tmp_path / "root", classes, form)
    archive = pack(folder, tmp_path / "packed")
    labels = np.arange(350) % classes
    plain = load_dataset(
        {"x_train": IMAGES[:300], "y_train": labels[:300], "x_test": IMAGES[300:], "y_test": labels[300:]}
    )
    for path in (folder, folder.parent, archive, str(archive.parent)):
        data = load_dataset(path, test_size=7)
        assert (data.name, data.classes[3], len(data.classes)) == (f"cifar{classes}", "c3", classes)
        np.testing.assert_array_equal(data.test.pixels, IMAGES[300:307])
        np.testing.assert_array_equal(data.test.labels, labels[300:307])
        assert (data.train.fingerprint(), data.val.fingerprint()) == (
            plain.train.fingerprint(),
            plain.val.fingerprint(),
        )
    assert list(archive.parent.iterdir()) == [archive]


def test_a_folder_with_both_sets_is_ambiguous(tmp_path):
    write_cifar(tmp_path, 10), write_cifar(tmp_path, 100)
    with pytest.raises(ValueError, match="both CIFAR-10 and CIFAR-100"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("form", "name", "cut"),
    [("binary", "test_batch.bin", 100), ("binary", "data_batch_2.bin", 3073), ("python", "data_batch_3", 100)],
)
def test_a_truncated_or_missing_batch_is_named(tmp_path, form, name, cut):
    path = write_cifar(tmp_path, form=form) / name
    path.write_bytes(path.read_bytes()[:-cut])
    with pytest.raises(ValueError, match=name):
        load_dataset(tmp_path)
    path.unlink()
    with pytest.raises(ValueError, match=f"lacks {name}"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("damage", [lambda b: b[:500_000], lambda b: b[:-4], lambda b: b[:9000] + b"xy" + b[9002:]])
def test_a_damaged_archive_is_named(tmp_path, damage):
    archive = pack(write_cifar(tmp_path), tmp_path)
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(ValueError, match="binary.tar.gz is damaged"):
        load_dataset(archive)


def test_a_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (write_cifar(tmp_path, form="python") / "test_batch").write_bytes(pickle.dumps({"data": Touch()}))
    with pytest.raises(ValueError, match="asks to run pathlib"):
        load_dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_oversized_member_is_refused_from_its_header(tmp_path):
    member = tarfile.TarInfo("train.bin")
    member.size = 2**32
    (tmp_path / "big.tar").write_bytes(member.tobuf())
    with pytest.raises(ValueError, match="big.tar holds over"):
        load_dataset(tmp_path / "big.tar")


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The archive that a server on loopback offers in place of the official one."""
    archive = pack(write_cifar(tmp_path), tmp_path / "served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(download, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        checksum = hashlib.sha256(archive.read_bytes()).hexdigest()
        monkeypatch.setitem(download.ARCHIVES, "cifar10", (archive.name, checksum))
        yield archive
        server.shutdown()


def test_the_download_happens_once(served):
    expected = load_dataset(served).fingerprint()
    assert load_dataset("cifar10").fingerprint() == expected
    shutil.rmtree(served.parent)
    assert load_dataset("cifar10").fingerprint() == expected


def test_a_bad_download_is_never_cached(served, tmp_path):
    served.write_bytes(served.read_bytes()[:1000])
    with pytest.raises(OSError, match=f"{served.name} has the wrong checksum"):
        load_dataset("cifar10")
    assert not list((tmp_path / "cache").iterdir())


def test_without_a_network_the_error_says_how_to_give_the_data(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(download, "BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}/")
        with pytest.raises(OSError, match="--data=PATH"):
            load_dataset("cifar100")
