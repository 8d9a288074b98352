"""`plan` and `submit`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from fleetd.cli import kept, plans
from fleetd.cli.client import Client
from fleetd.cli.live_run import not_applied, secret_warnings
from fleetd.cli.proposal import Choices, Proposal, propose
from fleetd.cli.terminal import confirm, say, show, show_json
from fleetd.cli.update import update_live_run
from fleetd.grid.document import Document
from fleetd.grid.load import open_grid
from fleetd.protocol.kept import KeptPod
from fleetd.protocol.submissions import Attach, Submit, Submitted
from fleetd.shared.errors import UserError
from fleetd.shared.home import Home
from fleetd.shared.spec import RunSpec
from fleetd.shared.text import dollars


def plan(path: Path, choices: Choices, as_json: bool) -> int:
    home = Home.locate()
    with propose(home, open_grid(path), choices, strict=False) as proposal, Client(home, start="never") as client:
        proposal.prepare(choices)
        kept_pods = kept.find_kept_pods(client, proposal)
        if as_json:
            adopted = next((pod for pod in kept_pods if not pod["why_not"]), None)
            adopts = adopted and {"pod": adopted["name"], "run": adopted["run"], "runs_again": adopted["runs_again"]}
            show_json(plans.as_json(proposal) | {"adopts": adopts})
        else:
            show(_plan_text(proposal, kept_pods))
    return 0


def _plan_text(proposal: Proposal, kept_pods: list[KeptPod]) -> str:
    lines = kept.plan_lines(proposal.spec, kept_pods) if proposal.todo else []
    return "\n  ".join([plans.as_text(proposal), *lines])


def send_proposal(client: Client, proposal: Proposal) -> Submitted:
    with proposal.cells_file() as cells_file:
        return client.call(Submit(proposal.submission(), cells_file))


def start_or_attach(client: Client, document: Document, choices: Choices, approve: Callable[[str], None]) -> Submitted:
    """Start the grid, or attach to its live run. Before a paid run, `approve` is asked, and raises to refuse."""
    with propose(client.home, document, choices, strict=True) as proposal:
        reply = update_live_run(client, proposal, choices, approve) if choices.update else _attach(client, proposal)
        if not reply:
            proposal.prepare(choices, client)
            say(_plan_text(proposal, kept.find_kept_pods(client, proposal)))
            if proposal.todo and proposal.spec.paid:
                approve(f"Rent pods, and spend up to {dollars(proposal.spec.budget or 0)}?")
            proposal.upload_inputs()
            if choices.rerun:
                proposal.start_over()
            if choices.keep_done:
                proposal.remember_kept()
            try:
                reply = send_proposal(client, proposal)
            except UserError:
                # Another command may have started a run in the folder meanwhile.
                if not (choices.update and (reply := update_live_run(client, proposal, choices, approve))):
                    raise
    if reply["attached"]:
        _say_attaching(reply, proposal.grid.spec)
    return reply


def _say_attaching(reply: Submitted, asked: RunSpec) -> None:
    run, live = reply["run"], RunSpec.model_validate(reply["spec"])
    limits = f", with its budget of {dollars(live.budget)}" if live.budget else ""
    say(f"Attaching to run {run} of this grid{limits}. Only --update changes a live run.")
    for line in [*not_applied(run, live, asked), *secret_warnings(run, reply["old_secrets"])]:
        say(f"warning: {line}")


def _attach(client: Client, proposal: Proposal) -> Submitted | None:
    # Every live run has saved credentials. If there are none, no run is live, and the daemon need not start yet.
    if not any(client.home.folder("credentials").iterdir()):
        return None
    return client.call(Attach(proposal.spec.results, proposal.grid.digest, proposal.credentials))


def submit(path: Path, choices: Choices, *, yes: bool, detach: bool) -> int:
    with Client(Home.locate(), start="always") as client:
        reply = start_or_attach(
            client, open_grid(path), choices, partial(confirm, yes=yes, refusal="nothing was rented")
        )
        return follow_or_detach(client, reply["run"], reply["event"], detach=detach)


def follow_or_detach(client: Client, run: str, event: int, *, detach: bool) -> int:
    if detach:
        show(run)
        say("The run goes on in the background. `fleetd wait` follows it.")
        return 0
    say(f"Run {run}")
    # Not at the top: the pods can start while this loads.
    from fleetd.cli.follow import Follower

    return Follower(client, run, event).follow()
