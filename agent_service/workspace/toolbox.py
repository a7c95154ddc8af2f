"""The programs that the sandbox service mounts in every sandbox, whatever its image."""

_TOOLBOX = "/.workcell/toolbox/ready"
PYTHON = (
    *(f"{_TOOLBOX}/ld.so", "--library-path", f"{_TOOLBOX}/lib", f"{_TOOLBOX}/bin/python3"),
    *("-I", "-S", "-B"),
)
