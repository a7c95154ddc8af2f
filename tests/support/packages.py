"""A Debian repository and a conda channel, small enough to write for each test run."""

import hashlib
import json

from tests.support.workspace import tar_of, write_tree


def publish_debs(folder, packages):
    """`packages` maps a name to its files and its postinst script."""
    index = ""
    for name, (files, script) in packages.items():
        control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: a\n"
        postinst = ("exec", f"#!/bin/sh -e\n{script}\n".encode())
        parts = {
            "debian-binary": b"2.0\n",
            "control.tar": tar_of({"./control": control.encode(), "./postinst": postinst}),
            "data.tar": tar_of(files),
        }
        deb = b"!<arch>\n" + b"".join(
            f"{part:16}{0:<12}{0:<6}{0:<6}{100644:<8}{len(data):<10}`\n".encode() + data
            for part, data in parts.items()
        )
        write_tree(folder, {f"{name}.deb": deb})
        digest = hashlib.sha256(deb).hexdigest()
        index += f"{control}Filename: ./{name}.deb\nSize: {len(deb)}\nSHA256: {digest}\n\n"
    write_tree(folder, {"Packages": index.encode()})


def publish_conda_packages(folder, packages):
    """`packages` maps a name and a version to their files."""
    index = {}
    for (name, version), files in packages.items():
        record = {"name": name, "version": version, "build": "0", "build_number": 0}
        record |= {"depends": [], "subdir": "noarch", "noarch": "generic"}
        paths = [{"_path": path, "path_type": "hardlink"} for path in files]
        info = {
            "info/index.json": json.dumps(record).encode(),
            "info/paths.json": json.dumps({"paths": paths, "paths_version": 1}).encode(),
        }
        packed, file = tar_of(info | files, mode="w:bz2"), f"{name}-{version}-0.tar.bz2"
        write_tree(folder, {f"noarch/{file}": packed})
        index[file] = record | {"size": len(packed), "sha256": hashlib.sha256(packed).hexdigest()}
    listing = {"info": {"subdir": "noarch"}, "packages": index}
    write_tree(folder, {"noarch/repodata.json": json.dumps(listing).encode()})
