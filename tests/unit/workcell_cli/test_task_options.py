import argparse
from types import SimpleNamespace

from workcell.agent import v1 as pb
from workcell.errors import ResourceExhaustedError
from workcell_cli.task_options import propose_setup


async def test_a_task_is_not_refused_for_want_of_a_sandbox_to_preview_its_setup(capsys):
    async def detect_setup(*_, **__):
        raise ResourceExhaustedError("TOO_MANY_SANDBOXES", "The service is full.")

    options = argparse.Namespace(detect_setup=False, setup=[], no_setup=False)
    request = pb.RunTaskRequest()
    await propose_setup(SimpleNamespace(detect_setup=detect_setup), options, request)

    assert not request.detect_setup and "--detect-setup" in capsys.readouterr().err
