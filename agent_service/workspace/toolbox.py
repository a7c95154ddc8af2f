"""The programs that the sandbox service mounts in every sandbox, whatever its image."""

_TOOLBOX = "/.workcell/toolbox/ready"
_LOADER = (f"{_TOOLBOX}/ld.so", "--library-path", f"{_TOOLBOX}/lib")
PYTHON = (*_LOADER, f"{_TOOLBOX}/bin/python3", "-I", "-S", "-B")
GIT = (*_LOADER, f"{_TOOLBOX}/bin/git")
