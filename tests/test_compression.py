"""A compressed file gives all of its entries, or an error."""

import bz2
import gzip
import io
import lzma
import zipfile
from compression import zstd
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import triples

from qmc_dask import InputError, ingest


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("ratings.csv", content)
    return buffer.getvalue()


PACKERS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": partial(zstd.compress, options={zstd.CompressionParameter.checksum_flag: 1}),
    ".zip": zipped,
}


@pytest.fixture(
    params=[(suffix, parts) for suffix in PACKERS for parts in (1, 2) if (suffix, parts) != (".zip", 2)], ids=str
)
def packed(request, ratings):
    """A file's name, and its streams. Parallel compressors write several."""
    suffix, parts = request.param
    lines = ratings.to_csv(index=False).encode().splitlines(keepends=True)
    return f"a.csv{suffix}", [
        PACKERS[suffix](b"".join(some)) for some in np.array_split(np.array(lines, object), parts)
    ]


def test_a_whole_file_is_read_in_any_letter_case(read, ratings, packed):
    name, streams = packed
    assert triples(read(b"".join(streams), name)) == triples(read(b"".join(streams), name.upper())) == triples(ratings)


def test_any_cut_is_an_error(read, packed):
    name, streams = packed
    content = b"".join(streams)
    for length in set(range(len(content))) - {len(streams[0])}:  # One whole stream is a sound file.
        with pytest.raises(InputError, match=name):
            read(content[:length], name)


def test_no_flipped_bit_gives_other_entries(read, ratings, packed):
    name, streams = packed
    content, rng, refused = b"".join(streams), np.random.default_rng(0), 0
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 1 << rng.integers(8)
        try:
            found = read(bytes(damaged), name)
        except InputError:
            refused += 1
        else:  # The bit was in a date, or in something else that the entries do not depend on.
            assert triples(found) == triples(ratings)
    assert refused > 0.7 * len(content)


def test_a_long_zstd_file_without_a_checksum_is_not_cut_silently(read):
    lines = "".join(f"{k},{k * 7919 % 1000},{k * k % 5}\n" for k in range(100_000))
    content = zstd.compress(lines.encode())
    for length in np.random.default_rng(0).integers(len(content), size=8):
        with pytest.raises(InputError, match="cannot be read"):
            read(content[:length], "a.csv.zst")


@pytest.mark.parametrize("name", ["a.parquet.gzip", "a.parquet.gz", "a.parquet.snappy", "a.snappy.parquet"])
def test_parquet_may_be_named_after_its_own_compression(tmp_path, ratings, name):
    ratings.to_parquet(tmp_path / name, compression="gzip")
    assert triples(ingest(tmp_path / name)) == triples(ratings)


def test_parquet_may_be_packed_from_outside(read, ratings):
    assert triples(read(gzip.compress(ratings.to_parquet()), "a.parquet.gz")) == triples(ratings)


@pytest.mark.parametrize("suffix", [*PACKERS, ".GZ"])
def test_output_is_packed_as_it_is_named(cli, small_model, suffix):
    cli("predict", "m.zarr", "ratings.csv", "-o", f"out.csv{suffix}")
    packed = Path(f"out.csv{suffix}")
    written = io.BytesIO(zstd.decompress(packed.read_bytes())) if suffix == ".zst" else packed  # pandas cannot.
    pd.testing.assert_frame_equal(
        pd.read_csv(written), pd.read_csv(io.StringIO(cli("predict", "m.zarr", "ratings.csv")))
    )
    assert suffix != ".zst" or packed.read_bytes()[4] & 4  # The frame's flag for a checksum.
