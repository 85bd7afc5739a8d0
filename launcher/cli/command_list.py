"""The subcommands of `launch`. Each has a module of its name in `commands`, with a function `main`."""

COMMANDS = {
    "watch": "run and supervise a command that starts its own ranks",
    "gpus": "show every host's GPUs, and who holds them",
    "check": "check the hosts, and time an all-reduce",
    "status": "list the runs, or show each rank of one",
    "logs": "print or follow a run's output",
    "stacks": "show where every rank is now",
    "profile": "trace a few steps of every rank, for Perfetto",
    "stop": "stop a run, or one of its tasks",
    "attach": "take over a run whose launcher is gone",
    "retry": "rerun the tasks that failed or never ran",
    "wait": "wait for a run, and exit with its code",
    "report": "show a run's verdict, and each rank's result",
    "fetch": "copy a job's files from its hosts",
    "explain": "explain a hang from flight-recorder dumps",
    "cleanup": "end what dead runs left behind",
    "prune": "remove old runs' folders, or old synced copies",
    "completion": "print the code for a shell's tab completion",
}
