# The default sandbox image, which is also the default toolbox image. The base is Debian or Ubuntu.
ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE} AS system

# Without the EXTERNALLY-MANAGED marker, pip finds the root read-only and installs under HOME.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bzip2 ca-certificates cmake curl file g++ gcc git git-lfs jq less libc6-dev make netbase \
        patch pkg-config procps python-is-python3 python3 python3-dev python3-pip python3-pytest \
        python3-venv ripgrep tzdata unzip wget xz-utils zip \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /usr/lib/python3*/EXTERNALLY-MANAGED

# Debian's Node is too old for many projects, so it comes from conda-forge, as toolchains do. This
# is a stage of its own so that the authorities that the downloads trust stay out of the image.
FROM system AS downloads
COPY authorities.pem /tmp/
RUN cat /etc/ssl/certs/ca-certificates.crt >>/tmp/authorities.pem \
    && pip install --quiet --no-cache-dir --cert /tmp/authorities.pem --only-binary :all: \
        --target /opt/rattler py-rattler==0.30.0
ARG CONDA_CHANNEL=conda-forge
COPY install_toolchains.py /tmp/
RUN SSL_CERT_FILE=/tmp/authorities.pem \
    python3 /tmp/install_toolchains.py "$CONDA_CHANNEL" /opt/node nodejs=24
# RunCode's kernel sees the system's and the user's packages. It has an environment of its own, so
# that a project can't come to depend on one of its libraries without declaring it.
RUN python3 -m venv --system-site-packages --without-pip /opt/jupyter \
    && /opt/jupyter/bin/python -m pip install --quiet --no-cache-dir --cert /tmp/authorities.pem \
        --only-binary :all: ipykernel==7.4.0

FROM system
COPY --from=downloads /opt/ /opt/
RUN ln -s /opt/node/bin/node /opt/node/bin/npm /opt/node/bin/npx /usr/local/bin/

ENV HOME=/home/sandbox
ENV PATH=$HOME/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LANG=C.UTF-8 \
    NPM_CONFIG_PREFIX=$HOME/.local \
    NPM_CONFIG_UPDATE_NOTIFIER=false \
    PIP_DISABLE_PIP_VERSION_CHECK=1
