"""The plan that a launch would make, without starting a worker."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.hosts.env import RunEnv, Say
from launcher.hosts.pool import HostPool
from launcher.options.record import Options
from launcher.planning.assign import check_size, make_plan, needs_detection
from launcher.planning.hosts import Host
from launcher.planning.model import Plan
from launcher.supervisor.prepare.free_gpus import free_gpus
from launcher.supervisor.prepare.preflight import noting_device_order, take_inventories


async def dry_run(options: Options, hosts: Sequence[Host], say: Say) -> Plan:
    """Contacts only this machine, and the remote hosts whose GPUs must be detected."""
    hosts = [host for host in hosts if not host.spare]
    rules = options.rules
    check_size(hosts, rules)
    if options.gpus:
        env = RunEnv.for_a_look("dry-run", options, say)
        async with free_gpus(env, HostPool(env), hosts, None) as hosts:
            pass
    checks_gpus = rules.gpu_check and not rules.cpu
    asked = [
        i
        for i, host in enumerate(hosts)
        if needs_detection(host, rules) or host.is_picked or (checks_gpus and options.access.is_local(host))
    ]
    if options.sync:  # nothing is copied, so the folder is not there
        options = replace(options, sync=False, workdir="~")
    env = RunEnv.for_a_look("dry-run", replace(options, command=None), say)
    pool = HostPool(env)
    try:
        await pool.connect([hosts[index] for index in asked])
        found = dict(zip(asked, await take_inventories(env, pool), strict=True))
        orders = {index: link.hello.device_order for index, link in zip(asked, pool.links, strict=True)}
    finally:
        await pool.close()
    plan = make_plan(hosts, [found.get(index) for index in range(len(hosts))], rules, dry_run=True)
    return noting_device_order(plan, [orders.get(index, "") for index in range(len(hosts))], options)
