# The default image, with the other test runners whose reports Workcell reads, and Debian's Node.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      cargo-web golang-go nodejs npm python3-pytest-xdist tox \
    && rm /usr/local/bin/node /usr/local/bin/npm /usr/local/bin/npx \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
COPY . /opt/runners/
