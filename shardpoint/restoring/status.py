"""What a restore did, for the program that asked for it."""

import re
from typing import Self

from shardpoint.errors import MismatchError
from shardpoint.objects.walk import walk
from shardpoint.restoring.ledger import MatchResult, listing
from shardpoint.restoring.restore import Restore


class RestoreStatus:
    """Tells what a restore did. `print` gives a short account. Its answers change as variables are made."""

    def __init__(self, root: object, restore: Restore | None) -> None:
        self._root, self._restore = root, restore

    @property
    def step(self) -> int | None:
        """Gives the restored step, or None for a new run and for a checkpoint that TensorFlow wrote."""
        manifest = self._restore.reader.manifest if self._restore else None
        return manifest.progress.step if manifest else None

    @property
    def restored(self) -> list[str]:
        """Gives the stored values that were loaded."""
        return self._stored(loaded=True)

    @property
    def unused(self) -> list[str]:
        """Gives the stored values that nothing has taken."""
        return self._stored(loaded=False)

    @property
    def unrestored(self) -> list[str]:
        """Gives the program's variables that keep their own values."""
        if self._restore is None:
            live = walk(self._root)
            return [live.label(node) for node in live.resources]
        matched = self._matched()
        return [matched.label(node) for node in self._left(matched)]

    def assert_existing_objects_matched(self) -> Self:
        """Raises a MismatchError, which is an AssertionError, if a variable of the program was not restored."""
        matched = self._matched()
        left = [matched.label(node) for node in self._left(matched) if node not in matched.omitted]
        if left:
            raise MismatchError(f"these were not restored:{listing(left)}")
        return self

    def assert_consumed(self) -> Self:
        """Raises a MismatchError unless every variable was restored and every stored value but save_counter taken."""
        self.assert_existing_objects_matched()
        ledger = self._required().ledger
        left = [ledger.name(node) for node in ledger.stored_values() if node not in ledger.consumed]
        if left:
            raise MismatchError(f"nothing took these stored values:{listing(left)}")
        return self

    def assert_nontrivial_match(self) -> Self:
        """Raises a MismatchError if nothing but the root matched."""
        if not self._required().ledger.matched_anything():
            raise MismatchError(f"nothing but the root matched. The checkpoint has:{listing(self.unused)}")
        return self

    def expect_partial(self) -> Self:
        """From here on, values that go unused and variables made with no stored value pass without a word."""
        if self._restore:
            self._restore.strict = False
        return self

    def __str__(self) -> str:
        if self._restore is None:
            return "Nothing to restore: the run is new."
        account = f"Loaded {len(self.restored)} values from {self._restore.reader.files.url}."
        for line in self._restore.ledger.growth.account.values() if self._restore.ledger.growth else ():
            account += f"\n{line}"
        rules = self._restore.rules  # By these, vocabularies and the state of callbacks are never taken.
        never = "|".join(["$^", *[".*/vocabulary$"] * rules.grow, *[r"callbacks($|[/ ])"] * rules.is_warm_start])
        for heading, left in (("Skipped", self.unused), ("Left new", self.unrestored)):
            names = [name for name in left if not re.match(never, name)]
            account += f"\n{heading} ({len(names)}):{listing(names)}" if names else ""
        return account

    def _required(self) -> Restore:
        if self._restore is None:
            raise MismatchError("nothing was restored: the run has no checkpoint")
        return self._restore

    def _matched(self) -> MatchResult:
        return self._required().ledger.compare(walk(self._root), 0, is_deferred=True)

    def _left(self, matched: MatchResult) -> list[int]:
        ledger = self._required().ledger
        return sorted(
            [*matched.missing, *matched.excused, *(n for n in matched.tasks if not ledger.is_done(matched, n))]
        )

    def _stored(self, loaded: bool) -> list[str]:
        if self._restore is None:
            return []
        ledger = self._restore.ledger
        return [ledger.name(node) for node in ledger.stored_values() if (node in ledger.loaded) == loaded]


def restore_of(status: RestoreStatus) -> Restore:
    """Is for Shardpoint's own use, and so no method."""
    return status._required()
