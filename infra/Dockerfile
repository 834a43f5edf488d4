# From the repository's root: docker build -f infra/Dockerfile -t quickmri .
# One image serves as Prefect worker, Ray head and Ray worker. torch's wheel brings CUDA; the host brings the driver.
FROM python:3.11-slim

# KubeRay's health probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget libgomp1 && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY quickmri /source/quickmri
COPY flows /source/flows
COPY tasks /source/tasks
COPY models /source/models
COPY infra /source/infra
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source && rm -r /source

ENV RAY_USAGE_STATS_ENABLED=0 DO_NOT_TRACK=1 THP_MEM_ALLOC_ENABLE=1 NUMBA_CACHE_DIR=/tmp/numba
RUN useradd --create-home --uid 1000 quickmri
USER 1000
WORKDIR /home/quickmri
CMD ["quickmri", "--help"]
