"""The one sequence of a save: check the replicas, assemble, name the files, upload them, and commit.

In a run the coordinator takes these steps, and workers or keepers do the uploading. together.py takes them all.
"""

import logging
from collections.abc import Sequence

from shardpoint.format.manifest import Metrics
from shardpoint.format.records import CheckpointEntry
from shardpoint.plan.reports import Assembly, Sent, WorkerReport, assemble, disagreement
from shardpoint.runs.commit import commit, destinations
from shardpoint.runs.reuse import find_sources
from shardpoint.runs.writer import Writer

logger = logging.getLogger("shardpoint")


class Assembler:
    """Checks the replicas as `replica_check` says, and warns once."""

    def __init__(self, replica_check: str) -> None:
        self._must_agree, self._has_warned = replica_check == "error", False

    def assemble(self, reports: Sequence[WorkerReport]) -> Assembly:
        assembly, problem = assemble(reports), disagreement(reports)
        if problem and self._must_agree:
            raise problem.reworded(
                f"step {reports[0].progress.step} was not saved: {problem}. Every replica must apply the same update "
                "to it. To save them as they are, set checkpoint.replica_check to warn, or give a Checkpointer "
                'replica_check="warn"'
            )
        if problem and not self._has_warned:
            self._has_warned = True
            logger.warning("%s. Each worker's share is saved from its own copy", problem)
        return assembly


class Save:
    """Holds a save that has its folder. `targets` says where each worker's files must go before `commit`."""

    def __init__(self, writer: Writer, assembly: Assembly) -> None:
        assembly = assembly.merged or assembly
        manifest = assembly.catalog.manifest
        assert manifest is not None
        self._writer, self._assembly = writer, assembly
        self.folder = writer.begin(manifest.progress.step)
        sources = find_sources(writer, manifest.progress, {file.sha256 for file in manifest.files if file.sha256})
        self.targets = destinations(assembly, self.folder, manifest.layout.workers, sources)

    def commit(self, metrics: Metrics, sent: Sent) -> CheckpointEntry:
        return commit(self._writer, self.folder, self._assembly, metrics, sent)
