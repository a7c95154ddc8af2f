# The two services' images: build with --target agent or --target sandbox.
# The base is Debian or Ubuntu, with Python 3.11 or newer among its packages.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS python
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

FROM python AS build
# For a proxy that inspects TLS: its certificates as PEM text. They stay in this stage.
ARG EXTRA_CA=""
ENV PIP_CERT=/tmp/ca.pem PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN { cat /etc/ssl/certs/ca-certificates.crt; echo "$EXTRA_CA"; } >/tmp/ca.pem \
    && python3 -m venv --without-pip /opt/workcell \
    && python3 -m venv /opt/uv && /opt/uv/bin/pip install uv
ENV SSL_CERT_FILE=/tmp/ca.pem VIRTUAL_ENV=/opt/workcell UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /src
COPY pyproject.toml requirements.txt ./
ARG EXTRAS="http mcp a2a web otel cluster kubernetes"
RUN /opt/uv/bin/uv pip install --constraint requirements.txt --requirements pyproject.toml \
    $(for extra in $EXTRAS; do echo --extra "$extra"; done)
COPY . .
RUN /opt/uv/bin/uv pip install --no-deps .

FROM python AS service
RUN useradd --uid 10001 --user-group --home-dir /data workcell \
    && install --directory --owner workcell --group workcell --mode 700 /data
COPY --from=build /opt/workcell /opt/workcell
ENV PATH=/opt/workcell/bin:$PATH HOME=/data WORKCELL_DATA_DIR=/data

FROM service AS sandbox
ENV WORKCELL_EGRESS_ASK_ENGINE=true
# The socket's group differs from host to host, so root looks it up and then gives way.
ENTRYPOINT ["sh", "-c", "exec setpriv --reuid workcell --regid workcell --groups \"$(stat -c %g /var/run/docker.sock)\" workcell sandbox \"$@\"", "workcell"]
CMD ["--listen", "0.0.0.0:50052"]

FROM service AS agent
USER workcell
ENTRYPOINT ["workcell", "agent"]
CMD ["--listen", "0.0.0.0:50051", "--sandbox", "sandbox:50052"]
