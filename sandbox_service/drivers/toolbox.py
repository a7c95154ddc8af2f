"""The source from which every driver fills its toolbox."""

from pathlib import Path

from sandbox_service import guest
from workcell._server.archives import tar_of

SOURCE = "/workcell-source"


def pack_sources() -> bytes:
    """A tar of SOURCE. The same code gives the same bytes, since they name what is made of them."""
    filler, package = Path(__file__).with_name("fill_toolbox.py"), Path(guest.__file__).parents[1]
    paths = {str(path.relative_to(package)): path for path in sorted(package.glob("guest/**/*.py"))}
    paths[filler.name] = filler
    return tar_of((f"{SOURCE[1:]}/{name}", path.read_bytes()) for name, path in paths.items())
