"""The paths that a request protects, and those whose tests it lets the patch change."""

from urllib.parse import unquote

from agent_service.journal.metadata import Files
from agent_service.path_patterns import PathPatterns
from workcell.agent import v1 as pb


class PathRules:
    def __init__(self, request: pb.RunTaskRequest) -> None:
        self._protected = PathPatterns(request.protected_paths)
        self._editable = PathPatterns(request.editable_paths)
        self._all_editable = request.no_default_protected_paths

    def is_protected(self, path: str) -> bool:
        return self._protected.match(path)

    def is_editable(self, path: str) -> bool:
        return (self._all_editable or self._editable.match(path)) and not self.is_protected(path)

    def protected_among(self, files: Files) -> set[str]:
        return {path for path in files if self.is_protected(unquote(path))}
