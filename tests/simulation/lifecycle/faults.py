"""What can happen to a simulated run. Each fault says whether it gives the job a reason to end."""

from .launchers import Launcher

PEER_TIMEOUT = 3.0


def reset_connections(world):
    ends = [end for end in world.network.ends if end.place.startswith("launcher") and not end.closed]
    for end in world.rng.sample(ends, world.rng.randint(0, len(ends))):
        world.network.reset(end)


def launcher_offline(world):
    world.network.cut(world.launcher.name, world.outage())


def launcher_loses_some_hosts(world):
    for name in world.rng.sample(sorted(world.machines), world.rng.randint(1, len(world.machines))):
        world.network.cut(frozenset((world.launcher.name, name)), world.outage())


def launcher_frozen(world):
    world.freeze([world.launcher], world.outage())


def everything_frozen(world):
    world.freeze([*world.launchers, *world.machines.values()], world.outage())


def short_outage(world):
    # Two in a row may add up to a long one.
    if world.time.now > world.calm_at:
        world.calm_at = world.time.now + 3 * PEER_TIMEOUT
        seconds, machine = world.rng.uniform(0, PEER_TIMEOUT), world.machine()
        world.freeze([machine], seconds) if world.rng.random() < 0.3 else world.network.cut(
            machine.name, seconds
        )


def wiped_folder(world):
    machine = world.machine()
    world.has_lost_records |= bool(machine.files or machine.latest_epoch[0])
    machine.files = {}
    if not any(each.is_alive and each is not world.launcher for each in world.launchers):
        machine.wipe()  # the recorded epoch is all that bars an earlier launcher from a run that is over


def full_disk(world):
    world.machine().disk_is_full = True


def finished_host_switched_off(world):
    for machine in world.machines.values():
        _switch_off_if_finished(world, machine)


def _switch_off_if_finished(world, machine):
    workers = [worker for host in machine.agents.values() for worker in host.workers.values()]
    has_finished = workers and all(worker.code == 0 and worker.task is None for worker in workers)
    # Someone must have heard that it finished.
    hosts = [host for other in world.machines.values() if other is not machine for host in other.live_agents]
    busy = [host for host in hosts if host.running]
    if has_finished and busy and all(host.mesh.finished >> workers[0].host.mesh.host & 1 for host in busy):
        world.has_lost_records = world.has_lost_a_host = True
        if world.rng.random() < 0.5:
            return machine.power_off()
        for host in machine.live_agents:  # an orderly shutdown
            host.loop.call_soon(host.agent.end, "terminated")
        world.kernel.call_later(1, machine.power_off)


def rival_supervisor(world):
    Launcher(world, attaches=True)


def launcher_killed(world):
    world.is_harmed |= not world.options.survive
    world.launcher.kill()


def worker_crashes(world):
    if running := [worker for worker in world.workers if worker.code is None and worker.host.is_alive]:
        world.is_harmed = True
        worker = world.rng.choice(running)
        worker.host.loop.call_soon(worker.host.exit_worker, worker, -9)


def agent_killed(world):
    for host in world.machine().live_agents:
        world.is_harmed = world.has_lost_records = True
        host.exit()
        host.has_lost_keeper = world.rng.random() < 0.5
        if not host.has_lost_keeper:
            world.kernel.call_later(world.options.grace, host.kill_workers, "its keeper")


def power_cut(world):
    world.is_harmed = world.has_lost_records = True
    machine = world.machine()
    machine.power_off()
    if world.rng.random() < 0.3:
        world.has_lost_a_host = True
    else:
        seconds = world.outage()
        machine.setup_fails_until = world.time.now + seconds + world.rng.choice([0, 4])
        world.kernel.call_later(seconds, machine.power_on)


def partition(world):
    world.is_harmed = True
    places = [*sorted(world.machines), world.launcher.name]
    side, seconds = world.rng.sample(places, world.rng.randint(1, len(places) - 1)), world.outage()
    for one in side:
        for other in places:
            if other not in side:
                world.network.cut(frozenset((one, other)), seconds)


def switch_off(name):
    """For a schedule: a power cut on this host."""

    def switched_off(world):
        world.is_harmed = world.has_lost_records = True
        world.machines[name].power_off()

    return switched_off


def switch_on(name, setup_fails_for=0.0):
    """For a schedule: this host answers again, but its --setup command fails for some seconds."""

    def switched_on(world):
        machine = world.machines[name]
        machine.setup_fails_until = world.time.now + setup_fails_for
        machine.power_on()

    return switched_on


HARMLESS = (
    reset_connections,
    launcher_offline,
    launcher_loses_some_hosts,
    launcher_frozen,
    everything_frozen,
    short_outage,
    wiped_folder,
    full_disk,
    finished_host_switched_off,
    rival_supervisor,
)
HARMFUL = (launcher_killed, worker_crashes, agent_killed, power_cut, partition)
