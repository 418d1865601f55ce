"""Run a Dask scheduler here, with workers in Slurm jobs and TLS between them, until interrupted."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import click
from dask_jobqueue import SLURMCluster
from distributed import Security

TLS = "qmc_dask.parallel.tls"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path, resolve_path=True))
@click.option("--host", required=True, help="The address by which compute nodes reach this machine.")
@click.option("--jobs", default=2, show_default=True)
@click.option("--cores", default=8, show_default=True, help="For each job, which runs one worker with so many threads.")
@click.option("--memory", default="32GB", show_default=True, help="For each job.")
@click.option("--walltime", default="04:00:00", show_default=True)
@click.option("--queue")
@click.option("--account")
@click.option("--interface", help="On which workers listen, such as ib0; by default, the one that faces the scheduler.")
def main(folder, host, jobs, **job):
    subprocess.run([Path(__file__).with_name("certificates.sh"), folder / "tls"], check=True)
    authority, certificate, key = (str(folder / "tls" / f"{name}.pem") for name in ("ca", "cert", "key"))
    files = {f"tls_{role}_cert": certificate for role in ("scheduler", "worker", "client")}
    files |= {f"tls_{role}_key": key for role in ("scheduler", "worker", "client")}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with SLURMCluster(
        n_workers=jobs,
        processes=1,
        security=Security(tls_ca_file=authority, require_encryption=True, **files),
        protocol="tls://",
        scheduler_options={"host": host, "dashboard_address": "127.0.0.1:0", "preload": [TLS]},
        worker_extra_args=[
            "--no-dashboard",
            "--dashboard-address=127.0.0.1:0",
            f"--preload={TLS}",
            f"--preload-nanny={TLS}",
        ],
        log_directory=str(folder),
        **job,
    ) as cluster:
        (folder / "scheduler.json").write_text(json.dumps({"address": cluster.scheduler_address}))
        flags = f"--tls-ca-file {authority} --tls-cert {certificate} --tls-key {key}"
        print(f"Give qmc-dask: --scheduler-file {folder / 'scheduler.json'} {flags}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
