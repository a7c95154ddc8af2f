# The least that a sandbox needs: no Python, no bash, no libc.
ARG BASE_IMAGE
FROM ${BASE_IMAGE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends busybox-static \
    && mkdir -p /out/bin /out/tmp && cp /bin/busybox /out/bin/ \
    && for applet in $(busybox --list | grep -vx busybox); do ln -s busybox "/out/bin/$applet"; done

FROM scratch
COPY --from=build /out/ /
