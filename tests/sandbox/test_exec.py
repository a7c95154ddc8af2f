from tests.support.sandboxes import collect
from workcell.sandbox import v1 as pb


async def test_a_command_gives_its_output_and_exit(box):
    ran = await box.run("echo out; echo err >&2; pwd; exit 3")
    assert (ran.stdout, ran.stderr) == (b"out\n/workspace\n", b"err\n")
    assert (ran.code, ran.reason) == (3, "EXITED")


async def test_a_throwaway_sandbox_takes_files_and_stdin(stub, image):
    request = pb.ExecRequest(
        spec={"image": image}, files={"a/b.txt": b"file "}, stdin=b"stdin", command="cat a/b.txt -"
    )
    assert (await collect(stub.Exec(request))).stdout == b"file stdin"
