# The clients that keep their own list of authorities, or ignore the proxy's variables.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN mkdir -p /usr/share/man/man1 && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      ca-certificates cargo default-jdk-headless git git-lfs golang-go maven python3-requests wget \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
