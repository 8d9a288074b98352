"""Sends a pod its job and the run's files, and tells how far an upload has come."""

from collections.abc import Callable
from dataclasses import replace

import anyio

from fleetd.daemon.controllers import jobs
from fleetd.daemon.state import events
from fleetd.daemon.state.apply import apply
from fleetd.daemon.state.pod import LivePod
from fleetd.shared.handover import Handover
from fleetd.shared.inputs import Input
from fleetd.shared.link import Link
from fleetd.shared.text import duration, file_size

_NOTE_SECONDS = 0.5  # between two notes
_LOG_SECONDS = 60  # between two lines in the run's log
_LEAST_BYTES = 2**23  # a smaller upload takes little more than the link's round trips


class Upload:
    def __init__(self, pod: LivePod) -> None:
        self._pod, self._now = pod, anyio.current_time  # a clock that stops while this machine sleeps
        self._began = self._logged_at = self._now()
        self._noted_at: float | None = None

    async def send(self, link: Link, handover: Handover | None = None) -> None:
        job = replace(jobs.job_for(self._pod), on_upload=self._note_progress)
        try:
            await (link.hand_over(job, handover) if handover else link.start(job))
        except Exception:
            # An upload that broke off was paid for too.
            self._end()
            raise

    def _note_progress(self, sent: int, total: int) -> None:
        pod, now = self._pod, self._now()
        if total < _LEAST_BYTES:
            return
        if sent == total:
            self._end()
            self._log(f"uploaded {file_size(total)} of files in {duration(now - self._began)}")
        elif self._noted_at is None or now - self._noted_at >= _NOTE_SECONDS:
            self._noted_at = now
            text = f"uploading files: {sent / total:.0%} of {file_size(total)}"
            if sent and now - self._began >= 2 * _NOTE_SECONDS:
                text += f", about {duration(max(1, round((now - self._began) * (total - sent) / sent)))} left"
            apply(events.NoteChanged(pod, text))
            if now - self._logged_at >= _LOG_SECONDS:
                self._log(text)

    def _log(self, text: str) -> None:
        self._logged_at = self._now()
        apply(events.Logged(self._pod.run, "upload", text, self._pod))

    def _end(self) -> None:
        if self._noted_at is not None:
            self._noted_at = None
            apply(events.UploadEnded(self._pod, self._now() - self._began))


class InputProgress:
    """Tells how far one input has come. Only the time in which the pod has nothing to run counts as its setup."""

    def __init__(self, pod: LivePod, sent: Input, has_other_work: Callable[[], bool]) -> None:
        self._pod, self._input, self._has_other_work = pod, sent, has_other_work
        self._now = anyio.current_time  # a clock that stops while this machine sleeps
        self._began = self._logged_at = self._noted_at = self.moved_at = self._now()
        self._first: int | None = None  # the bytes that the pod had already
        self._latest, self._waited = 0, 0.0
        self.is_whole = False
        self._show(f"uploading {sent.path}")

    def _show(self, text: str) -> None:
        now, is_ahead = self._now(), self._has_other_work()
        self._waited += 0 if is_ahead else now - self._noted_at
        self._noted_at = now
        apply(events.NoteChanged(self._pod, f"{text}, for its next cells" if is_ahead else text))

    def note(self, sent: int) -> None:
        now, path, size = self._now(), self._input.path, self._input.size
        self._first, self._latest = sent if self._first is None else self._first, sent
        self.moved_at = now
        if sent == size:
            self._show(f"checking the upload of {path}")
        elif now - self._noted_at >= _NOTE_SECONDS:
            text = f"uploading {path}: {sent / size:.0%} of {file_size(size)}"
            if sent > self._first and now - self._began >= 2 * _NOTE_SECONDS:
                left = (now - self._began) * (size - sent) / (sent - self._first)
                text += f", about {duration(max(1, round(left)))} left"
            self._show(text)
            if now - self._logged_at >= _LOG_SECONDS:
                self._logged_at = now
                apply(events.Logged(self._pod.run, "upload", text, self._pod))

    def end(self) -> None:
        pod, seconds, sent = self._pod, self._now() - self._began, self._latest - (self._first or 0)
        self._waited += 0 if self._has_other_work() else self._now() - self._noted_at
        apply(events.UploadEnded(pod, self._waited))
        if self.is_whole:
            apply(events.InputSent(pod, self._input, sent, seconds))
