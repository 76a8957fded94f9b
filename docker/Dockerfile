# From the repository's root: docker build -f docker/Dockerfile -t greenroom .
# No CUDA base image is needed: torch's wheels bring the libraries and Triton, and the host brings the driver.
FROM python:3.11-slim-trixie

# Triton compiles C at run time, with gcc and the headers that this image's Python comes with.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libnuma1 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /cache --no-create-home greenroom \
    && install --directory --owner greenroom --group greenroom /cache

# Unset, pip's own index gives the CUDA build, which also runs on a CPU. PyTorch's index for the CPU gives a far
# smaller image; it has others for other versions of CUDA.
ARG TORCH_INDEX_URL=""
ARG TORCH_VERSION=2.13.0
RUN pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "torch==$TORCH_VERSION"

COPY . /src
RUN pip install --no-cache-dir /src

# Models and compiled kernels stay in the volume. Some clusters mount the driver under /usr/local/nvidia.
ENV HOME=/cache \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
VOLUME /cache
WORKDIR /cache
USER 10001:10001
EXPOSE 8000

# tini reaps orphans, and lets a signal end a start that has not yet set its handlers.
ENTRYPOINT ["tini", "--", "greenroom"]
CMD ["serve", "HuggingFaceTB/SmolLM2-360M-Instruct", "--host", "0.0.0.0"]
