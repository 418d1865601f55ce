# From the checkout's root: docker build -f cluster/Dockerfile -t qmc-dask .
FROM python:3.15-slim
COPY pyproject.toml README.md /src/
COPY qmc_dask /src/qmc_dask
RUN pip install --no-cache-dir "/src[s3]" && rm -r /src && useradd --create-home --uid 1000 dask
USER 1000
WORKDIR /home/dask
CMD ["qmc-dask", "--help"]
