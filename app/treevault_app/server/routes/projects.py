"""Projects and their quotas."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Path, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from treevault.projects.registry import list_entries
from treevault_app.server.auth.authorize import base_path, caller_of, key_of, project_of, service_of
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import api_router
from treevault_app.server.projects.service import Project
from treevault_app.server.settings import Size

router = api_router("service")

NameInPath = Annotated[str, Path(description="The project's name.", examples=["vision"])]
Quota = Annotated[Size | None, Field(description="Bytes, or a size with a unit.", examples=["2TB"])]


class NewProject(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = Field(examples=["vision"])
    quota: Quota = None


class ProjectChange(BaseModel):
    model_config = ConfigDict(extra="forbid")
    quota: Quota


@dataclass(frozen=True)
class OwnProject(Project):
    has_projects: bool = False
    """True for a root with projects, even if the caller may not list them."""


class Projects(BaseModel):
    items: list[Project]


@router.get("/v1/project")
@needs("read")
def get_project(request: Request) -> OwnProject:
    """Get this project's stored bytes, its quota, its last save and its last verify."""
    service, name = service_of(request), project_of(request)
    has_projects = not name and bool(list_entries(service.root))
    return OwnProject(**vars(service.project(name)), has_projects=has_projects)


@router.get("/v1/projects")
@needs("service")
def list_projects(request: Request) -> Projects:
    """List the projects by name."""
    return Projects(items=service_of(request).projects())


@router.post("/v1/projects", status_code=201)
@needs("service")
def create_project(request: Request, reply: Response, new: NewProject) -> Project:
    """Create a vault of its own under `/p/{name}`."""
    actor, quota = caller_of(request).name, new.quota and int(new.quota)
    project = service_of(request).create_project(actor, new.name, quota, key_of(request))
    reply.headers["location"] = f"{base_path(request, project.name)}/v1/project"
    return project


@router.patch("/v1/projects/{name}")
@needs("service")
def change_project(request: Request, name: NameInPath, change: ProjectChange) -> Project:
    """Set the quota, or lift it with null."""
    quota = change.quota and int(change.quota)
    return service_of(request).set_quota(caller_of(request).name, name, quota)


@router.delete("/v1/projects/{name}", status_code=204)
@needs("service")
def remove_project(
    request: Request,
    name: NameInPath,
    force: Annotated[bool, Query(description="Needed if it has checkpoints.")] = False,
) -> None:
    """Erase the project with its checkpoints, its history and its tokens. There is no undo."""
    service_of(request).remove_project(caller_of(request).name, name, force)
