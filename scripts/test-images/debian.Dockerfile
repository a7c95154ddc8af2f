# An ordinary image that knows nothing of Workcell.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      ca-certificates curl git make procps python3 python3-pip python3-venv ripgrep \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
