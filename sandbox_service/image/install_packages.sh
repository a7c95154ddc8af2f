# Runs as root in a builder sandbox, with the names of system packages as its arguments.
set -e
if command -v apt-get >/dev/null; then
    export DEBIAN_FRONTEND=noninteractive
    # apt would take an unknown name for an expression.
    options="-o APT::Cmd::Pattern-Only=true -o Dpkg::Use-Pty=0"
    mkdir -p /usr/share/man/man1 # Slim images lack it, and Java's packages fail without it.
    [ -e /usr/sbin/policy-rc.d ] || { # No package may start its server here.
        printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
        chmod 755 /usr/sbin/policy-rc.d
    }
    apt-get $options --quiet update
    apt-get $options --quiet --yes --no-install-recommends --no-remove install "$@"
    apt-get clean
    rm -rf /var/lib/apt/lists/*
elif command -v apk >/dev/null; then
    apk add --no-cache "$@"
elif command -v dnf >/dev/null; then
    # dnf heeds no variable for authorities.
    dnf install --assumeyes ${SSL_CERT_FILE:+"--setopt=sslcacert=$SSL_CERT_FILE"} "$@"
    dnf clean all
else
    echo "the image has none of apt-get, apk and dnf" >&2
    exit 1
fi
# Sandboxes ignore these bits already. Without them, that is not the only guard.
find / -xdev -type f \( -perm -4000 -o -perm -2000 \) -exec chmod ug-s {} +
