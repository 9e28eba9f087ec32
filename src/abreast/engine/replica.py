"""A replica's process: `python -m abreast.engine.replica PLACE`, with the launcher on stdin and stdout."""

import gc
import sys
import warnings

from abreast.engine.orders import Done
from abreast.errors import InputError, RunError
from abreast.hardware.child import Link
from abreast.hardware.process import keep_freed_memory


def main() -> None:
    place, link = int(sys.argv[1]), Link()
    warnings.filterwarnings("ignore", module="PIL")  # a damaged image is reported by path instead
    keep_freed_memory(2**28)  # until the plan says how much; trials must run as training will
    gc.disable()  # torch makes a million objects that will never be garbage
    from abreast.engine.duties import Duties  # which takes seconds, and the launcher may die meanwhile

    gc.freeze()
    gc.enable()
    duties = Duties(place, link.send)
    while True:
        order = link.orders.get()
        try:
            link.send(Done(duties.obey(order)))
        except (InputError, RunError) as error:
            link.send(error)
        except Exception as error:
            # It stays alive, so that the others wait rather than fail with errors of their own.
            link.send(duties.explain(error))


if __name__ == "__main__":
    main()
