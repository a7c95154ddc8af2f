"""What each group of calls works with."""

from agent_service.dispatch.local import Dispatcher
from agent_service.runner.services import Services


class Api:
    def __init__(self, services: Services, dispatcher: Dispatcher) -> None:
        self.services = services
        self.dispatcher = dispatcher
        self.store = services.store
        self.hub = services.hub
