"""The analyses of one state of a project, which share their caches."""

from pgcollection_migrate.analysis.back_ends import BackEnds
from pgcollection_migrate.analysis.calls import CallGraph
from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.analysis.origins import Origins
from pgcollection_migrate.analysis.patches import Patches
from pgcollection_migrate.analysis.project import Project
from pgcollection_migrate.analysis.signatures import Signatures
from pgcollection_migrate.releases import Releases


class Codebase:
    def __init__(self, project: Project, releases: Releases) -> None:
        self.project = project
        self.releases = releases
        self.hierarchy = Hierarchy(project)
        self.calls = CallGraph(self.hierarchy)
        self.patches = Patches(project)
        self.back_ends = BackEnds(project)
        self.signatures = Signatures(self.calls, self.patches)
        self.origins = Origins(self.signatures, self.back_ends, releases.names)
