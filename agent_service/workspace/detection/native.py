"""The setup of a Go, Rust or CMake project."""

from agent_service.workspace.detection.project import Project, lookup
from agent_service.workspace.detection.versions import dotted, parse


def detect_go(project: Project) -> None:
    if not (manifest := project.first("go.work", "go.mod")):
        return
    # An older Go would download the one that either line names.
    least = max(
        parse(project.find(manifest, rf"^[ \t]*{line}(1\.[\d.]+)"))
        for line in (r"go[ \t]+", r"toolchain[ \t]+go")
    )
    suits = parse(project.programs.get("go", "")) >= least
    is_vendored = project.first("vendor/modules.txt")
    if project.provide("go", f"go>={dotted(least)}" if least else "go", suits=suits):
        project.run(*[] if is_vendored else ["go mod download"])


def detect_cargo(project: Project) -> None:
    if not (manifest := project.toml("Cargo.toml")):
        return
    # The file with no ending is TOML too, or else only the channel's name.
    pinned = project.find(
        project.first("rust-toolchain", "rust-toolchain.toml"),
        r"""^(?:[ \t]*channel[ \t]*=[ \t]*['"])?(1\.[\d.]+)""",
    )
    pin = parse(pinned)[:2]
    least = parse(
        lookup(manifest, "package.rust-version", str)
        or lookup(manifest, "workspace.package.rust-version", str)
    )
    own = parse(project.programs.get("cargo", ""))
    toolchain = f"rust={dotted(pin)}" if pin else f"rust>={dotted(least)}" if least else "rust"
    if project.provide("cargo", toolchain, suits=own[: len(pin)] == pin and own >= least):
        lock = project.lock("Cargo.toml", "Cargo.lock")
        project.run("cargo fetch" + " --locked" * project.must_be_current(lock))


def detect_cmake(project: Project) -> None:
    if not project.first("CMakeLists.txt"):
        return
    least = parse(project.find("CMakeLists.txt", r"(?i)^cmake_minimum_required\s*\(\s*VERSION(.+)"))
    suits = parse(project.programs.get("cmake", "")) >= least
    if project.provide("cmake", f"cmake>={dotted(least)}" if least else "cmake", suits=suits):
        folder = "cmake-build" if project.first("build") else "build"
        # ExternalProject downloads while it builds.
        build = f'cmake --build {folder} --parallel "$(nproc)"'
        excuse = "" if project.demands.builds else ' || echo "The build failed."'
        project.run(f"cmake -S . -B {folder}", build + excuse)
