"""What comes before the first round: imports, compilation, and the processor that it compiles for."""

import os
import subprocess
import sys
import tempfile

import click

from .harness import data_option, median_time, out_option, report, timed

PASS = """
import numpy, qmc_dask
history = qmc_dask.fit(qmc_dask.synthetic.ratings().data, solver="variational", rank=30, max_iter=6, threads=1).history
print(numpy.median(numpy.diff([line["seconds"] for line in history])))
"""
TARGETS = {
    "this processor": {},
    "AVX2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"},
    "generic": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
}


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=os.environ | environment, check=True, capture_output=True, text=True
    ).stdout


@click.command(help=__doc__)
@data_option
@out_option
def main(data, out):
    with tempfile.TemporaryDirectory() as folder:
        fit = "-m", "qmc_dask", "fit", data / "ml-100k/u.data", f"{folder}/m.zarr", "--force", "--solver"
        times = {
            f"first fit, compiling, {name}": timed(python, *fit, name, NUMBA_CACHE_DIR=f"{folder}/{name}")[0]
            for name in ("variational", "auto")
        }
        times["second fit, variational"] = median_time(
            lambda: python(*fit, "variational", NUMBA_CACHE_DIR=f"{folder}/variational")
        )
    times["import numba, dask, zarr, pyarrow"] = median_time(lambda: python("-c", "import numba, dask, zarr, pyarrow"))
    times["--help"] = median_time(lambda: python("-m", "qmc_dask", "--help"))
    times |= {f"a pass over 1M ratings, {name}": float(python("-c", PASS, **flags)) for name, flags in TARGETS.items()}
    report(out, "startup", [{"task": task, "seconds": seconds} for task, seconds in times.items()])


if __name__ == "__main__":
    main()
