# Targets: `cpu` and `gpu` serve, `cpu-train` and `gpu-train` also train, and `cpu-ray` and `gpu-ray`
# are also nodes of a Ray cluster. See docs/guides/docker.md.

# CUDA and cuDNN come as wheels, pinned with the rest, so the GPU needs no base image of its own.
FROM python:3.14-slim-trixie AS base
ENV PATH=/opt/venv/bin:$PATH \
    PIP_CONSTRAINT=/opt/requirements/constraints.txt \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_ONLY_BINARY=:all:
RUN python -m venv /opt/venv


# One list for each extra, so that an edit elsewhere in pyproject.toml reinstalls nothing.
FROM base AS requirements
WORKDIR /opt/requirements
COPY pyproject.toml constraints.txt ./
RUN python <<'PYTHON'
import pathlib, tomllib

source = pathlib.Path("pyproject.toml")
project = tomllib.loads(source.read_text())["project"]
source.unlink()
for extra in ("cpu", "gpu", "train", "ray", "postgres", "s3"):
    needed = project["dependencies"] + project["optional-dependencies"][extra]
    pathlib.Path(f"{extra}.txt").write_text("\n".join(needed) + "\n")
PYTHON


# Polyvote alone. It is each target's last layer, so a change to the source rebuilds only that.
FROM base AS application
COPY --from=requirements /opt/requirements /opt/requirements
COPY . /opt/source
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install --no-deps --no-warn-script-location --prefix /opt/application /opt/source


FROM base AS runtime
# A new named volume takes its owner from this folder. User 1000 is a Linux host's first, so that
# user's private data can be mounted for training.
RUN useradd --uid 1000 --user-group --home-dir /var/lib/polyvote --no-create-home polyvote \
    && install --directory --owner polyvote --group polyvote --mode 700 /var/lib/polyvote
WORKDIR /var/lib/polyvote
ENV POLYVOTE_HOME=/var/lib/polyvote \
    POLYVOTE_HOST=0.0.0.0 \
    POLYVOTE_PORT=8000 \
    HF_HOME=/var/lib/polyvote/huggingface \
    RAY_USAGE_STATS_ENABLED=0 \
    PYTHONUNBUFFERED=1
COPY --from=requirements /opt/requirements /opt/requirements
# OpenVINO's plugins for other devices and formats are never loaded, and are two fifths of it.
COPY --chmod=755 <<'SHELL' /usr/local/bin/install-extras
#!/bin/sh -e
pip install $(printf -- '-r /opt/requirements/%s.txt ' postgres s3 "$@")
cd /opt/venv/lib/python3*/site-packages
rm -f openvino/libs/cache.json openvino/libs/*_[gn]pu_plugin* openvino/libs/*tensorflow* \
    openvino/libs/*pytorch* openvino/libs/*paddle* openvino/libs/*gguf*
SHELL
EXPOSE 8000
# Not urllib, which would send the request to a configured proxy.
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['POLYVOTE_PORT'])); c.request('GET', '/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["polyvote"]
CMD ["serve"]


FROM runtime AS gpu-libraries
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    POLYVOTE_DEVICE=cuda
RUN --mount=type=cache,target=/root/.cache/pip install-extras gpu

FROM runtime AS cpu-libraries
RUN --mount=type=cache,target=/root/.cache/pip install-extras cpu


FROM gpu-libraries AS gpu-train
# The `torch` engine compiles its kernels.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
RUN --mount=type=cache,target=/root/.cache/pip install-extras gpu train
COPY --from=application /opt/application /opt/venv
USER 1000:1000

FROM cpu-libraries AS cpu-train
# PyPI's PyTorch brings CUDA. An index of its builds for the CPU spares that.
ARG TORCH_INDEX
RUN --mount=type=cache,target=/root/.cache/pip PIP_EXTRA_INDEX_URL=$TORCH_INDEX install-extras cpu train
COPY --from=application /opt/application /opt/venv
USER 1000:1000


# What a Ray node has besides. KubeRay's probes use wget.
FROM scratch AS ray
COPY --chmod=755 <<'SHELL' /install
#!/bin/sh -e
apt-get update
apt-get install -y --no-install-recommends wget
rm -r /var/lib/apt/lists
install-extras ray
SHELL

FROM gpu-train AS gpu-ray
USER root
RUN --mount=type=cache,target=/root/.cache/pip --mount=from=ray,target=/ray /ray/install
USER 1000:1000

FROM cpu-train AS cpu-ray
USER root
RUN --mount=type=cache,target=/root/.cache/pip --mount=from=ray,target=/ray /ray/install
USER 1000:1000


FROM gpu-libraries AS gpu
COPY --from=application /opt/application /opt/venv
USER 1000:1000

# Last, so that a build with no target gives the image that runs anywhere.
FROM cpu-libraries AS cpu
COPY --from=application /opt/application /opt/venv
USER 1000:1000
