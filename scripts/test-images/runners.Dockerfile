# The default image, with the other test runners whose reports Workcell reads.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      cargo-web golang-go python3-pytest-xdist tox \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
COPY . /opt/runners/
