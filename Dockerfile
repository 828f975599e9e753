# Four images: docker build --target api|worker-cpu|worker-cuda|worker-npu .

# Debian 12: from glibc 2.41 on, the loader refuses MNN's wheel, which asks for an executable stack.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /src
COPY pyproject.toml README.md ./
COPY normcheck normcheck
COPY api api
COPY cli cli
COPY migrations migrations
COPY workers workers
RUN pip wheel --no-deps --wheel-dir /wheel .


FROM ${PYTHON_IMAGE} AS base
ENV NORMCHECK_DATA_DIR=/var/lib/normcheck NORMCHECK_CACHE_DIR=/var/cache/normcheck PYTHONUNBUFFERED=1
# A new volume takes its owner from the folder that it covers.
RUN groupadd --gid 10001 normcheck \
    && useradd --uid 10001 --gid 10001 --create-home normcheck \
    && install -d -o normcheck -g normcheck /var/lib/normcheck /var/cache/normcheck
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir /wheel/*.whl
WORKDIR /home/normcheck
ENTRYPOINT ["normcheck"]


FROM base AS worker-cpu
# For boards. The package recommends X11's tools, which a worker has no use for.
RUN apt-get update && apt-get install -y --no-install-recommends openssh-client && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir "$(ls /wheel/*.whl)[cpu,litert,mnn,one,opencv]"
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
CMD ["worker", "--device", "cpu"]


FROM base AS worker-cuda
# The extra brings CUDA and cuDNN. NVIDIA's container toolkit mounts the host's driver.
RUN pip install --no-cache-dir "$(ls /wheel/*.whl)[cuda]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
CMD ["worker", "--device", "cuda"]


# Intel builds its NPU driver for Ubuntu only. Its release notes name the Level Zero loader that goes with it.
FROM scratch AS npu-driver
ADD --checksum=sha256:1efcd4b60c22abee751d8f2705962cbcc2a569de45c7e0e670cf08afbfcdc1d2 \
    https://github.com/intel/linux-npu-driver/releases/download/v1.38.0/linux-npu-driver-v1.38.0.20260910-34487311128-ubuntu2404.tar.gz \
    /driver.tar.gz
ADD --checksum=sha256:3c846af24f84a89150f6a4c6adcb4ea4ebef74dc119fe44f4e269bfaa72c7ba6 \
    https://github.com/oneapi-src/level-zero/releases/download/v1.32.0/libze1_1.32.0%2Bu24.04_amd64.deb \
    /loader.deb

FROM ubuntu:24.04 AS worker-npu
ENV NORMCHECK_CACHE_DIR=/var/cache/normcheck PYTHONUNBUFFERED=1 PATH=/opt/normcheck/bin:$PATH
# The kernel module and the firmware are the host's.
RUN --mount=from=npu-driver,target=/npu \
    mkdir /tmp/driver && tar -xf /npu/driver.tar.gz -C /tmp/driver \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates libtbb12 python3-venv /npu/loader.deb \
        /tmp/driver/intel-driver-compiler-npu_*.deb /tmp/driver/intel-level-zero-npu_*.deb \
    && rm -rf /tmp/driver /var/lib/apt/lists/*
RUN groupadd --gid 10001 normcheck \
    && useradd --uid 10001 --gid 10001 --create-home normcheck \
    && install -d -o normcheck -g normcheck /var/cache/normcheck \
    && python3 -m venv /opt/normcheck
COPY --from=wheel /wheel /wheel
# ONNX Runtime is the default reference.
RUN pip install --no-cache-dir "$(ls /wheel/*.whl)[cpu]"
WORKDIR /home/normcheck
USER 10001:10001
ENTRYPOINT ["normcheck"]
CMD ["worker", "--device", "npu"]


FROM base AS api
USER 10001:10001
EXPOSE 8000
CMD ["serve", "--host", "0.0.0.0", "--port", "8000"]
