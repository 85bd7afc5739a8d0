"""The script that a worker runs when `launcher.run` was given a function."""

import os
import sys


def main() -> None:
    bundle = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    sys.path[0] = os.path.join(bundle, "pickling")  # the caller's own version, which the pickle is made for
    import pickle

    import cloudpickle

    del sys.path[0]
    source = os.environ.pop("LAUNCH_CALL")
    result_file = os.environ.pop("LAUNCH_RESULT")
    with open(source, "rb") as file:
        folders, limit = pickle.load(file)
        sys.path[:0] = [folder for folder in map(os.path.abspath, folders) if folder not in sys.path]
        function, args, kwargs = pickle.load(file)
    result = cloudpickle.dumps(function(*args, **kwargs))
    if len(result) > limit:
        raise ValueError(
            f"the result takes {len(result):,} bytes, over the limit of {limit:,}: save it to a file"
        )
    with open(result_file, "wb") as output:
        output.write(result)


if __name__ == "__main__":
    main()
