"""How a peer tells `racing` of its progress. TensorFlow's environment imports this too."""

import json
import os
import time


def report(event, **fields):
    os.makedirs("run", exist_ok=True)
    with open("run/events.jsonl", "a") as log:
        print(json.dumps({"event": event, "time": time.time(), **fields}), file=log)
