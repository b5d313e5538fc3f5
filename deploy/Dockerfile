# An image for every pod of deploy/rayjob.yaml. Untested: no container engine has built this file.
# From the root of the repository: docker build --file deploy/Dockerfile --tag your-registry/your-project .
FROM python:3.12-slim

# Some releases of KubeRay probe a pod with wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md requirements.txt /src/
COPY shardpoint /src/shardpoint
COPY workers /src/workers
COPY orchestrator /src/orchestrator
# CUDA comes as wheels, and the driver from the node.
RUN pip install --no-cache-dir --constraint /src/requirements.txt '/src[gcs,azure,parquet,ray-data]' 'tensorflow[and-cuda]'
# GKE mounts the driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=/usr/local/nvidia/bin:$PATH

# Put your own project here instead.
COPY configs /app/configs
COPY examples /app/examples
WORKDIR /app
