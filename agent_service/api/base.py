"""What each group of calls works with."""

from agent_service.services import Services
from agent_service.tasks.dispatch import Dispatcher


class Api:
    def __init__(self, services: Services, dispatcher: Dispatcher) -> None:
        self.services = services
        self.dispatcher = dispatcher
        self.store = services.store
        self.hub = services.hub
