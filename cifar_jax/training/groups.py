"""A config with folds or seeds stands for a tree of runs, each in a folder of its own."""

import dataclasses
from collections.abc import Iterator

from ml_collections import ConfigDict

from cifar_jax.config.tree import assign, copy_of, members_of
from cifar_jax.runs.checkpoints import Checkpoints
from cifar_jax.runs.folder import RunFolder


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """One run, or the group of its `members`."""

    config: ConfigDict
    folder: RunFolder
    members: tuple["Job", ...]

    @classmethod
    def of(cls, config: ConfigDict, folder: RunFolder) -> "Job":
        members = []
        for name, changes in members_of(config).items():
            member = copy_of(config)
            for key, value in changes.items():
                assign(member, key, value)
            members.append(cls.of(member, RunFolder(folder.path / name)))
        return cls(config, folder, tuple(members))

    def walk(self) -> Iterator["Job"]:
        yield self
        for member in self.members:
            yield from member.walk()

    def leaves(self) -> list["Job"]:
        """The jobs that train weights."""
        return [job for job in self.walk() if not job.members]

    def has_begun(self) -> bool:
        return bool(Checkpoints(self.folder.path, self.config.train.select).steps())
