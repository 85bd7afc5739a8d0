"""Puts an attempt together from its handover: the workers' variables, the workload, the output and the `Begin`."""

from collections.abc import Callable

from launcher import protocol as p
from launcher.diagnosis.events import Began, Event
from launcher.diagnosis.evidence import BlindSpot
from launcher.diagnosis.failure.mentions import tells_of_a_peer
from launcher.diagnosis.hosts import neighbours
from launcher.hosts.env import RunEnv
from launcher.hosts.link import Link
from launcher.hosts.pool import HostPool
from launcher.output.console import STDERR
from launcher.output.lost_store import LostStoreFilter
from launcher.output.relay import Relay, without_colours
from launcher.output.tracebacks import TracebackFilter
from launcher.planning.environment import job_variables
from launcher.supervisor import handover
from launcher.supervisor.attempt import Attempt
from launcher.supervisor.context import RunContext
from launcher.supervisor.handover import Handover
from launcher.supervisor.journal import Journal
from launcher.supervisor.owner import RunOwner
from launcher.supervisor.services.debugger import Prompts
from launcher.supervisor.workloads.factory import make_workload
from launcher.supervisor.workloads.starts import StartBuilder
from launcher.supervisor.workloads.workload import Workload


def assemble_attempt(
    context: RunContext,
    pool: HostPool,
    current: Handover,
    mesh_token: str,
    prompts: Prompts,
    told: set[BlindSpot],
    owner: RunOwner,
) -> Attempt:
    """`told` has the blind spots of which the user knows from earlier attempts."""
    env = context.env
    console = context.console
    recorder = context.recorder
    announcer = context.announcer
    options = env.options
    plan = current.plan
    number = current.attempt
    shared = job_variables(plan, current.rendezvous, env.run_id, number, options.max_restarts)
    if options.requeue:  # Lightning would take us for torchrun, and leave out its handler for Slurm's signal
        del shared["TORCHELASTIC_RUN_ID"]
    terminal: dict[str, str] = {}
    starts = StartBuilder(
        plan,
        options,
        current.network.routes,
        current.rendezvous,
        shared,
        terminal,
        current.resumes,
        _may_restart(current),
    )
    journal = Journal(env, recorder, pool, plan, _first_event(env, current))
    workload = make_workload(context, pool, journal, starts, owner, lambda *output: relay.feed(*output))

    # rich draws its bars only for a terminal, and then it colours all that it prints.
    poses_as_a_terminal = console.has_live_line and all(console.is_terminal.values())
    may_get_a_terminal = options.workload_kind.ranks_are_learnt and any(console.is_terminal.values())

    def log(source: int, data: bytes) -> None:
        data = without_colours(data) if poses_as_a_terminal or may_get_a_terminal else data
        for name in workload.logs_of(source):
            recorder.log(name, data)
        announcer.log_output(source, data)

    def may_leave_out_tracebacks() -> bool:
        return plan.world_size > 1 and attempt.is_failing()  # a lone worker's output passes unchanged

    # Tasks fail each for itself, and a file or a pipe gets everything.
    is_filtered = console.is_terminal[STDERR] and workload.output_is_by_rank
    tracebacks = TracebackFilter(may_leave_out_tracebacks, tells_of_a_peer) if is_filtered else None
    lost_store = None
    if workload.output_is_by_rank and plan.world_size > 1:
        lost_store = LostStoreFilter(lambda: attempt.has_rank_0_ended_well(), announcer.say)
    relay = Relay(console, log, workload.sources, options.tag, options.show_ranks, tracebacks, lost_store)
    if console.has_live_line:  # workers write to pipes, so progress bars learn their width from these
        terminal |= {"COLUMNS": str(console.width() - len(relay.tag(0))), "LINES": "24"}
    if poses_as_a_terminal:
        terminal["TTY_COMPATIBLE"] = "1"
    announcer.tag_for(workload.sources)
    send_begin = _begin_sender(env, pool, current, mesh_token, journal.state.status_interval, workload)
    attempt = Attempt(context, pool, journal, workload, relay, prompts, told, send_begin, owner.on_started)
    return attempt


def _first_event(env: RunEnv, current: Handover) -> Event:
    options = env.options
    began = Began(
        current.attempt,
        options.stall_warning,
        options.stall_timeout,
        options.workload_kind.tasks(current.plan),
        current.plan.to_json(),
        options.progress_timeout,
        retries=options.retries,
        skipped=list(options.skipped_tasks),
        final_codes=list(options.no_restart_on),
        addresses=_addresses(current),
        is_watched=options.workload_kind.ranks_are_learnt,
    )
    return Event(env.clock.now(), None, began, current.elapsed)


def _addresses(current: Handover) -> list[list[str]]:
    return [
        [host.name, agent.hello.hostname, *(each["address"] for each in agent.hello.interfaces)]
        for host, agent in zip(current.plan.hosts, current.agents, strict=False)
    ]


def _may_restart(current: Handover) -> bool:
    return len(current.history) < current.spec.options.max_restarts


def _begin_sender(
    env: RunEnv, pool: HostPool, current: Handover, mesh_token: str, status_every: int, workload: Workload
) -> Callable[[Link], None]:
    packed, secrets = handover.pack(current)
    secrets |= {"key": pool.credentials.key, "token": pool.credentials.token, "mesh": mesh_token}
    options = env.options
    routes = current.network.routes
    agents = current.agents
    stays = options.survive and _may_restart(current)

    def send(link: Link) -> None:
        peers = [(n, routes[n].address, agents[n].hello.port) for n in neighbours(link.index, len(agents))]
        keeps = link.index < handover.HOSTS_WITH_A_HANDOVER
        time_left = options.time_limit and options.time_limit - env.elapsed
        begin = p.Begin(
            current.attempt, link.index, mesh_token, peers, stays, secrets if keeps else {}, time_left
        )
        begin = begin._replace(has_tasks=not workload.fails_as_one, status_every=status_every)
        link.send(begin, packed if keeps else b"")

    return send
