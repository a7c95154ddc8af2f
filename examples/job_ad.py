"""Tools that run in your own process: no job ad is written before its requirement profile."""

from typing import Literal

from pydantic import BaseModel

import workcell


class Profile(BaseModel):
    role: str
    skills: list[str]


def requirement_profile(role: str, skills: list[str]) -> Profile:
    """Records what a role needs."""
    return Profile(role=role, skills=skills)


@workcell.tool(requires=[requirement_profile])
def job_ad(tone: Literal["formal", "casual"], requirement_profile: Profile) -> str:
    """Writes the job ad for the latest requirement profile."""
    opening = "We are seeking" if tone == "formal" else "Join us as"
    ad = f"{opening} a {requirement_profile.role}: {', '.join(requirement_profile.skills)}."
    print(f"Published: {ad}")
    return ad


if __name__ == "__main__":
    agent = workcell.Agent(tools=[requirement_profile, job_ad], no_default_tools=True)
    result = agent.run("Write a job ad for a backend engineer", "We use Python and gRPC.")
    print(result.output or result.error.message)
