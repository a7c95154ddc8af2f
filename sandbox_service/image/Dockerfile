# The default sandbox image, which is also the default toolbox image. The base is Debian or Ubuntu.
ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE}

# Without the EXTERNALLY-MANAGED marker, pip finds the root read-only and installs under HOME.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl gcc git libc6-dev make nodejs npm patch procps python-is-python3 \
        python3 python3-dev python3-pip python3-pytest python3-venv ripgrep unzip \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /usr/lib/python3*/EXTERNALLY-MANAGED

ENV HOME=/home/sandbox
ENV PATH=$HOME/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LANG=C.UTF-8 \
    NPM_CONFIG_PREFIX=$HOME/.local \
    NPM_CONFIG_UPDATE_NOTIFIER=false \
    PIP_DISABLE_PIP_VERSION_CHECK=1
