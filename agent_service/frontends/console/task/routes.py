"""The routes of a task's page, and of the form that starts a task."""

from starlette.routing import Route

ROUTES: list[Route] = []
