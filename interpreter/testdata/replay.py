"""Stands for a kernel of an earlier release: it wants the requests that that one got, and answers as it did."""

import json
import os
import signal
import sys

steps = json.loads(sys.argv[1])
if any(step.get("sigint") for step in steps):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
requests = (json.loads(line) for line in sys.stdin if line.strip())
token = ""
for step, request in zip(steps, requests):
    if "token" in request:
        token, request["token"] = request["token"], "TOKEN"
    if request != step["request"] or step.get("sigint") and not signal.sigtimedwait([signal.SIGINT], 0):
        sys.exit(f"got {request} in place of {step}")
    os.write(1, step.get("stdout", "").replace("TOKEN", token).encode())
    os.write(2, step.get("stderr", "").replace("TOKEN", token).encode())
sys.stdin.read()
