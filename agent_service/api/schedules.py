"""The calls for tasks that start by the clock."""

import asyncio

from agent_service.api.base import Api
from workcell._server.auth import Caller
from workcell.agent import v1 as pb


class SchedulesApi(Api):
    async def create_schedule(
        self, request: pb.CreateScheduleRequest, caller: Caller
    ) -> pb.CreateScheduleResponse:
        creating = self.dispatcher.scheduler().create(caller.tenant, request)
        return pb.CreateScheduleResponse(schedule=await asyncio.shield(creating))

    async def list_schedules(
        self, request: pb.ListSchedulesRequest, caller: Caller
    ) -> pb.ListSchedulesResponse:
        return await self.dispatcher.scheduler().page(caller.tenant, request)

    async def delete_schedule(
        self, request: pb.DeleteScheduleRequest, caller: Caller
    ) -> pb.DeleteScheduleResponse:
        await self.dispatcher.scheduler().delete(caller.tenant, request.schedule_id)
        return pb.DeleteScheduleResponse()
