"""Compressed files yield their true values or report a problem."""

import bz2
import gzip
import io
import lzma
import multiprocessing
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb import log_reader

from ..logs import encode_log, get_log_content, get_log_path, load_without_warnings, make_log
from ..tools import require_program


def compress_zstd(data):
    return subprocess.check_output([require_program("zstd"), "-q"], input=data)


COMPRESSORS = [gzip.compress, lzma.compress, bz2.compress, compress_zstd]
INLINE = get_log_path("inline").read_bytes()


def flip_bit(data, offset):
    return data[:offset] + bytes([data[offset] ^ 16]) + data[offset + 1 :]


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_all_members_are_read_and_padding_is_ignored(compress, tmp_path):
    (tmp_path / "a").write_bytes(compress(INLINE) + bytes(8) + compress(INLINE) + bytes(4))
    (tmp_path / "b").write_bytes(compress(INLINE))
    assert tl.load(tmp_path).files.lengths.tolist() == [130, 65]


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_corrupt_member_is_reported_and_earlier_members_load(compress):
    member = compress(INLINE)
    log = load_without_warnings(member + flip_bit(member, len(member) // 2) + member)
    assert get_log_content(log) == get_log_content(
        load_without_warnings(INLINE)
    ) and "is corrupt" in str(log.problems[0])


@pytest.mark.parametrize("compress", [gzip.compress, compress_zstd])
@pytest.mark.parametrize("shift", range(3))
def test_checksum_failure_discards_all_values_of_the_member(compress, shift, tmp_path):
    data = encode_log({"x": np.random.default_rng(1).integers(0, 50, (30_000, 8))})
    compressed_data = compress(data) if compress is compress_zstd else compress(data, 1)
    (path := tmp_path / "log").write_bytes(
        flip_bit(compressed_data, len(compressed_data) * 3 // 4 + 97 * shift)
    )
    with pytest.warns(tl.TensorLogWarning, match="none of its values can be trusted"):
        assert tl.load(path)["x"].shape == (0, 8)
    with pytest.raises(tl.DamagedLogError):
        list(log_reader.read_stream(path))


@pytest.mark.parametrize("suffix", [".log.zst", ".npz.gz", ".parquet.xz", ".tfrecord.bz2"])
def test_every_format_saves_compressed(suffix, tmp_path):
    (log := load_without_warnings("inline")).save(path := tmp_path / f"out{suffix}")
    reloaded_log = tl.load(path)
    assert get_log_content(reloaded_log) == get_log_content(log) and "out of" in repr(reloaded_log)


@pytest.fixture
def spooled_log_bytes(monkeypatch):
    monkeypatch.setattr("tensorlog_nb.storage.spool.MEMORY_BYTES", 1000)
    return encode_log({"x": np.arange(4000).repeat(128).reshape(-1, 128)})


def test_full_temporary_directory_raises_write_error(spooled_log_bytes, tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(spooled_log_bytes, 1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, limits[1]))
    try:
        for source in tmp_path, tmp_path / "log.gz":
            with pytest.raises(tl.WriteError, match="temporary directory"):
                tl.load(source)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def _read_repeatedly(log):
    sys.exit(any((log.to_numpy()["x"][:, 0] != np.arange(4000)).any() for _ in range(40)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_read_their_own_rows(spooled_log_bytes):
    log, context = tl.load(io.BytesIO(spooled_log_bytes)), multiprocessing.get_context("fork")
    workers = [context.Process(target=_read_repeatedly, args=[log]) for _ in range(3)]
    for worker in workers:
        worker.start()
    assert [worker.join() or worker.exitcode for worker in workers] == [0, 0, 0]


def test_terminated_save_leaves_no_file(tmp_path):
    code = "import os\nfrom tensorlog_nb.storage.atomic_output import open_atomic_output\n"
    code += "with open_atomic_output('out.log') as file: file.write(b'x'); os.kill(os.getpid(), 15)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_unreadable_corpus_file_is_not_overwritten(tmp_path):
    make_log({"x": [1.0]}).save(tmp_path / "a.log")
    (tmp_path / "b.log").write_bytes(
        old_data := encode_log({"x": [2.0]}).replace(b"double", b"doubel")
    )
    with pytest.raises(tl.WriteError, match="Cannot overwrite"):
        load_without_warnings(tmp_path).save(tmp_path / "b.log")
    assert (tmp_path / "b.log").read_bytes() == old_data
