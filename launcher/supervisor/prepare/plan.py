"""Settling the plan for an attempt: making it, checking it against the options, and telling the user."""

from collections.abc import Mapping

from launcher import protocol as p
from launcher import wording
from launcher.errors import Refused
from launcher.hosts.pool import HostPool
from launcher.options.record import Options
from launcher.planning.model import Plan
from launcher.planning.network import describe_routes
from launcher.render.plan import summarise
from launcher.supervisor.context import RunContext
from launcher.supervisor.prepare import preflight


async def settle_plan(
    context: RunContext, pool: HostPool, faulty_gpus: Mapping[str, p.Trouble], earlier: Plan | None
) -> tuple[Plan, preflight.Network]:
    """Returns a plan for the pool's hosts, and their network. `earlier` is the plan of the last attempt."""
    env = context.env
    say = context.announcer.say
    command = env.options.command
    preflight.warn_about_hosts(env, pool)
    if command and command.call:
        await preflight.deliver_function(command.call, pool)
    plan = await preflight.plan_and_claim(env, pool, faulty_gpus)
    _check_worker_counts(plan, earlier, env.options)
    context.recorder.document("plan.json", plan.to_json())
    for warning in (*plan.warnings, *await preflight.variable_warnings(env, pool)):
        say(warning, "warning")
    preflight.warn_about_shown_ranks(env, pool, plan)
    network = await preflight.find_network(env, pool, plan)
    for warning in network.warnings:
        say(warning, "warning")
    say(_headline(env.run_id, plan, env.options))
    if len(plan.hosts) > 1:
        say(describe_routes(plan.hosts, network.routes))
    return plan, network


def _check_worker_counts(plan: Plan, earlier: Plan | None, options: Options) -> None:
    workers = wording.count(plan.world_size, "worker")
    least = options.min_workers
    if least and plan.world_size < least:
        few = f"the hosts would run {workers}, fewer than --min-workers {least}"
        raise Refused(f"{few}\n  Lower it, or list more hosts.")
    if not least and earlier and plan.world_size != earlier.world_size:
        raise Refused(f"the hosts would now run {workers}, and not {earlier.world_size}")
    size = options.gpus_per_task
    most = max(map(len, plan.by_host))
    if size > most:
        raise Refused(f"a task runs on one host, and none has {size} devices\n  Use --gpus-per-task {most}.")


def _headline(run_id: str, plan: Plan, options: Options) -> str:
    headline = f"run {run_id}: {summarise(plan, options.workload_kind.ranks_are_learnt)}"
    if options.name:
        headline += f", named {options.name}"
    if options.config:
        headline += f", with the defaults of {options.config}"
    return headline
