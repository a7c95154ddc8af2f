"""A driver with no containers. Its guests speak the real frames, and only keep their claim."""

import asyncio

from sandbox_service.drivers.base import FEATURES, Capabilities, Driver, ImageInfo
from sandbox_service.guest import frames
from sandbox_service.messages import Description, UsageReport


class FakeGuest(asyncio.Transport):
    def __init__(self, image):
        super().__init__()
        self.image = image
        self.requests = []
        self.description = Description(
            version=frames.VERSION, record="", seconds_left=60, is_busy=False
        )
        self._receiver = None

    def connect(self, receiver):
        self._receiver, self._reader = receiver, frames.FrameReader(skip_padding=True)
        receiver.connection_made(self)

    def write(self, data):
        for kind, number, payload in self._reader.feed(data):
            if kind == frames.OPEN:
                result = self._answer(frames.decode_message(payload))
                payload = frames.encode_message(frames.END, number, result)
            if kind in (frames.HELLO, frames.OPEN):
                asyncio.get_running_loop().call_soon(self._receiver.data_received, payload)

    def abort(self):
        if receiver := self._receiver:
            self._receiver = None
            receiver.connection_lost(None)

    def is_closing(self):
        return self._receiver is None

    def get_write_buffer_size(self):
        return 0

    def _answer(self, request):
        self.requests.append(request)
        if request["op"] == "claim":
            self.description["record"] = request["record"]
            return {"has_room": True}
        if request["op"] == "prepare":
            return {"version": frames.VERSION, "start_time": 0.0}
        if request["op"] == "usage":
            return UsageReport(disk_bytes=0, memory_bytes=0, is_settled=True, needs_measuring=False)
        return self.description if request["op"] == "describe" else {}


class FakeDriver(Driver):
    def __init__(self):
        self.capabilities = Capabilities(FEATURES, cpus=4, memory_bytes=1 << 40)
        self.guests = {}
        self.starts = 0
        self.image_version = 1
        self.start_error = None

    async def close(self, keep):
        for sandbox_id in self.guests.keys() - keep:
            await self.remove(sandbox_id)

    async def default_image(self):
        return "default"

    def is_default_image(self, name):
        return name == "default"

    async def resolve_image(self, name):
        return ImageInfo(name, f"{name}@{self.image_version}", {}, [])

    async def home_in(self, image, spec):
        return "/home/sandbox"

    async def start(self, sandbox_id, image, spec, new_receiver, layer=""):
        self.starts += 1
        if self.start_error:
            raise self.start_error
        self.guests[sandbox_id] = guest = FakeGuest(image)
        guest.connect(receiver := new_receiver())
        return receiver

    async def connect(self, sandbox_id, receiver):
        self.guests[sandbox_id].connect(receiver)

    async def list_running(self):
        return list(self.guests)

    async def list_stored(self):
        return list(self.guests)

    async def is_running(self, sandbox_id):
        return sandbox_id in self.guests

    async def remove(self, sandbox_id):
        if guest := self.guests.pop(sandbox_id, None):
            guest.abort()
