"""Tells the user what a pod has noticed about its cells."""

from collections.abc import Sequence

from fleetd.daemon.state import events
from fleetd.daemon.state.apply import apply
from fleetd.daemon.state.pod import LivePod
from fleetd.shared.link import Note
from fleetd.shared.text import mask

_MOST_WARNINGS = 10  # for one link; each cell may change another file
_WARNINGS = {
    "restored": "a cell changed or deleted the shipped {subject}; later cells see the original. Write to $FLEETD_OUT",
    "changed": (
        "later cells on its pod do not see the shipped {subject} as submitted, because it was changed or deleted "
        "and could not be restored. Write to $FLEETD_OUT"
    ),
    "folder": "a cell deleted or emptied its working folder, which is made again for later cells",
    "waits": (
        "pods on one machine wait for each other, because their services all use {subject}. "
        "Serve on $FLEETD_PORT to run them side by side"
    ),
}


def _subject(note: Note) -> str:
    if note.kind != "waits":
        return note.subject
    return f"socket {note.subject}" if note.subject.startswith("/") else f"port {note.subject}"


def _reason_to_wait(note: Note) -> str | None:
    if note.kind == "fetching":
        return f"waits for its input {note.subject} from the bucket"
    return f"waits for {_subject(note)}" if note.kind == "waits" else None


class PodNotes:
    def __init__(self, pod: LivePod) -> None:
        self._pod = pod
        self._told: set[Note] = set()
        self._waiting = ""  # the pod's reason to wait in its last report

    def tell(self, notes: Sequence[Note]) -> None:
        pod = self._pod
        for note in (note for note in notes if note.kind in _WARNINGS):
            if note not in self._told and (len(self._told) < _MOST_WARNINGS or note.kind == "changed"):
                self._told.add(note)
                apply(events.WarnedOnce(pod.run, _WARNINGS[note.kind].format(subject=_subject(note))))
        waiting = next(filter(None, map(_reason_to_wait, notes)), "")
        was_waiting, self._waiting = self._waiting, waiting
        shown = pod.note or ""
        # Another task's note is replaced by a reason to wait, but is not cleared.
        if waiting != shown and (waiting or shown == mask(was_waiting, pod.run.credentials.hidden)):
            apply(events.NoteChanged(pod, waiting))
