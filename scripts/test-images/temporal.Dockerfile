# Stands in for temporalio/temporal, with its user and entry point.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN useradd --uid 1000 --create-home temporal
COPY temporal /usr/local/bin/
USER temporal
ENTRYPOINT ["temporal"]
