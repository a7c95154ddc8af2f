"""How memory is searched."""

from pydantic import Field, PositiveFloat

from agent_service.settings.model import ApiKey, BaseUrl
from workcell.settings import Settings


class MemorySettings(Settings):
    memory_fade_days: PositiveFloat = 180
    embedding_model: str = ""
    embedding_base_url: BaseUrl | None = None
    embedding_api_key: ApiKey | None = None
    embedding_min_similarity: float = Field(0.25, gt=0, lt=1)
