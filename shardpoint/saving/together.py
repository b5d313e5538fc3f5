"""A save with no coordinator. Every worker writes its share, and worker 0 commits once all have."""

from shardpoint.format.manifest import Metrics
from shardpoint.group.team import Team
from shardpoint.plan.reports import Sent
from shardpoint.plan.writes import Target
from shardpoint.runs.writer import Writer
from shardpoint.saving.sequence import Assembler, Save
from shardpoint.saving.snapshot import Snapshot
from shardpoint.saving.upload import files_of, upload


def save_together(team: Team, writer: Writer, snapshot: Snapshot, metrics: Metrics, assembler: Assembler) -> None:
    reports, saves = team.each(lambda: snapshot.report), list[Save]()

    def begin() -> list[dict[int, Target]]:
        saves.append(Save(writer, assembler.assemble(reports)))
        return list(saves[0].targets)

    targets = team.first(begin)[team.rank]
    sent = Sent.total(team.each(lambda: upload(writer.store, files_of(snapshot, targets))))
    team.first(lambda: saves[0].commit(metrics, sent))
    if not team.rank:
        writer.tidy()
