"""The message that starts each host's workers."""

from collections.abc import Sequence

from launcher.common import protocol as p
from launcher.job.link import Link
from launcher.job.options import Options
from launcher.plan import environment
from launcher.plan.model import Plan
from launcher.plan.network import Route


def start_orders(
    plan: Plan,
    options: Options,
    links: Sequence[Link],
    routes: Sequence[Route],
    shared: dict[str, str],
    defaults: dict[str, str],
    attempt: int,
) -> list[p.Start]:
    assert options.command
    positions = environment.group_variables(plan)
    orders = []
    for link, crew, route in zip(links, plan.by_host, routes, strict=True):
        argv = options.command.argv(link.hello.python) + list(options.restart_args if attempt else ())
        workers = [
            p.WorkerSpec(
                rank=w.rank,
                argv=argv,
                env=positions[w.rank] | environment.own_variables(plan, w),
                gpu=w.device.uuid,
            )
            for w in crew
        ]
        # An interface that was asked for by name beats a variable that the host's profile happens to set.
        asked = options.interface or link.host.settings.keys() & {"interface", "address"}
        forced = {
            name: value for name, value in route.defaults().items() if asked and name not in options.env
        }
        host_defaults = environment.host_defaults(crew) | route.defaults() | defaults
        orders.append(p.Start(workers, shared | forced, host_defaults, options.probe, list(options.preload)))
    return orders
