"""Deciding whether an attempt's workers get --restart-args."""

import shlex

from launcher import protocol as p
from launcher.hosts.pool import HostPool
from launcher.supervisor.context import RunContext


async def should_resume(context: RunContext, pool: HostPool, is_restart: bool) -> bool:
    """With --resume-if, a file on rank 0's host decides. Otherwise, any attempt but the job's first resumes."""
    options = context.env.options
    pattern = options.resume_if
    if pattern is None:
        job = options.slurm
        has_run = bool(context.earlier) or bool(job and job.restarts and not context.is_reopened)
        return is_restart or (options.requeue and has_run)
    first = pool.links[0]
    (matched,) = await pool.on_each(lambda link: link.ask(p.Match(pattern), p.Matched), [first])
    if matched.found:
        news = f"has {pattern}, so the workers get {shlex.join(options.restart_args)}"
    else:
        news = f"has no {pattern}, so the workers start from the beginning"
    context.announcer.say(f"{first.host.label} {news}")
    return matched.found
