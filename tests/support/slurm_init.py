"""The first process of the private cluster. It runs each command on its standard input, and ends when that does."""

import json
import os
import subprocess
import sys

if os.getpid() != 1 or os.geteuid() == 0:
    sys.exit("The cluster runs only as an unprivileged user, in a PID namespace of its own.")

if server := os.fork():
    while os.wait()[0] != server:  # a first process inherits every orphan, and must reap it
        pass
    sys.exit()

for line in sys.stdin:
    request = json.loads(line)
    options = {"env": os.environ | request["env"], "stdin": subprocess.DEVNULL, "start_new_session": True}
    if request["background"]:
        with open("slurm-daemons.log", "a") as log:
            subprocess.Popen(request["command"], stdout=log, stderr=log, **options)
        print(json.dumps([0, "", ""]), flush=True)
    else:
        done = subprocess.run(request["command"], capture_output=True, text=True, timeout=300, check=False, **options)
        print(json.dumps([done.returncode, done.stdout, done.stderr]), flush=True)
