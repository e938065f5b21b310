# From the repository root:
#   docker build --file deploy/training.Dockerfile --tag hearsay-training .
# For NVIDIA GPUs, add --build-arg EXTRAS=gcp,gpu.
FROM python:3.14-slim AS build
ARG EXTRAS=gcp
WORKDIR /source
COPY setup.py pyproject.toml constraints.txt README.md ./
COPY configs configs
COPY preprocessing preprocessing
COPY serving serving
COPY trainer trainer
RUN python -m venv /opt/hearsay && /opt/hearsay/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM python:3.14-slim
COPY --from=build /opt/hearsay /opt/hearsay
RUN useradd --create-home --uid 1000 hearsay
USER 1000
WORKDIR /home/hearsay
ENV PATH=/opt/hearsay/bin:$PATH PYTHONUNBUFFERED=1
# Where hosted GPU machines mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Exec form, so that SIGTERM reaches the trainer, which then writes a checkpoint.
ENTRYPOINT ["python", "-m", "trainer.task"]
