# From the repository's root: docker build --file docker/Dockerfile --target cpu .   (or --target gpu)
FROM python:3.11.15-slim-bookworm AS slim
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# Lists of their own, so that only a change to the dependencies installs them again.
FROM slim AS lists
WORKDIR /lists
COPY pyproject.toml constraints.txt ./
RUN python <<'END'
import pathlib, tomllib
project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]
pathlib.Path("cpu.txt").write_text("\n".join(project["dependencies"]))
pathlib.Path("gpu.txt").write_text("\n".join(project["optional-dependencies"]["all"]))
END

FROM slim AS wheel
WORKDIR /source
COPY LICENSE README.md constraints.txt pyproject.toml ./
# jori/examples links to it.
COPY examples examples
COPY jori jori
RUN PIP_CONSTRAINT=constraints.txt pip wheel --no-deps --wheel-dir /wheel .

FROM slim AS base
# For PDFs that name a Korean font without holding it.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/*
# A volume takes the owner of the folder that it covers, so the cache has to exist.
RUN useradd --uid 1000 --create-home jori && install --directory --owner jori --group jori /home/jori/.cache
WORKDIR /home/jori
COPY --from=lists /lists/constraints.txt /lists/cpu.txt /opt/jori/
RUN pip install --constraint /opt/jori/constraints.txt --requirement /opt/jori/cpu.txt
# Numba and Prefect's UI would write among the installed packages, which are root's.
ENV NUMBA_CACHE_DIR=/home/jori/.cache/numba \
    PREFECT_SERVER_UI_STATIC_DIRECTORY=/home/jori/.cache/prefect-ui \
    PYTHONUNBUFFERED=1
ENV DO_NOT_TRACK=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    RAY_USAGE_STATS_ENABLED=0
CMD ["jori", "--help"]

# torch's wheels bring CUDA, and the container runtime brings the driver.
FROM base AS gpu
# torch.compile and Triton build their launchers at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
COPY --from=lists /lists/gpu.txt /opt/jori/
RUN pip install --constraint /opt/jori/constraints.txt --requirement /opt/jori/gpu.txt
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 1000:1000

FROM base AS cpu
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 1000:1000
