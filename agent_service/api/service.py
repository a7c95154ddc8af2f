"""AgentService, whole. Every door leads here."""

from agent_service.api.artifacts import ArtifactsApi
from agent_service.api.commands import CommandsApi
from agent_service.api.messages import MessagesApi
from agent_service.api.records import RecordsApi
from agent_service.api.schedules import SchedulesApi
from agent_service.api.tasks import TasksApi


class AgentApi(TasksApi, MessagesApi, ArtifactsApi, CommandsApi, RecordsApi, SchedulesApi):
    pass
