"""What the Docker driver asks of each kind of engine."""

from sandbox_service.drivers.docker.driver import can_skip_networking, kernel_parameters


def test_an_engine_is_asked_only_for_what_it_can_do():
    plain = {"ServerVersion": "26.1.5+dfsg1", "DefaultRuntime": "runc", "OperatingSystem": "Debian"}
    assert kernel_parameters(plain) and can_skip_networking(plain, None)
    assert not can_skip_networking(plain, "runsc")
    assert not can_skip_networking(plain | {"OperatingSystem": "Docker Desktop"}, None)
    for mode in ("rootless", "userns"):
        engine = plain | {"SecurityOptions": ["name=seccomp,profile=builtin", f"name={mode}"]}
        assert not kernel_parameters(engine) and not can_skip_networking(engine, None)
