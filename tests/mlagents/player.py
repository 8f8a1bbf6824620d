"""Stands in for a Unity build: it serves mlagents-envs' own mock scene over real gRPC, on loopback.

It runs under the second environment's Python, and writes what it was sent to a JSON file.
"""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

import grpc
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import UnityToExternalProtoStub
from mlagents_envs.mock_communicator import MockCommunicator

FAULTS = {
    "kill-parent": lambda: os.kill(os.getppid(), signal.SIGKILL),
    "freeze-parent": lambda: os.kill(os.getppid(), signal.SIGSTOP),
    "crash": lambda: os._exit(7),
    "hang": lambda: None,
}
STEPS_BEFORE_FAULT = 5

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--mlagents-port", type=int, required=True)
parser.add_argument("--record", type=Path, required=True)
parser.add_argument("--discrete", action="store_true")
parser.add_argument("--fault", choices=FAULTS)
options, _ = parser.parse_known_args()

channel = grpc.insecure_channel(
    f"127.0.0.1:{options.mlagents_port}", [("grpc.enable_http_proxy", 0)]
)
scene = MockCommunicator(options.discrete)
record = {"pids": [os.getpid(), os.getppid()], "arguments": sys.argv[1:], "actions": []}


def exchange(output):
    options.record.write_text(json.dumps(record))
    message = UnityMessageProto(header={"status": 200}, unity_output=output)
    return UnityToExternalProtoStub(channel).Exchange(message, timeout=120, wait_for_ready=True)


record["seed"] = exchange(scene.initialize(None)).unity_input.rl_initialization_input.seed
reply = exchange(None)
record["side_channel"] = reply.unity_input.rl_input.side_channel.hex()
while reply.header.status == 200:
    if options.fault and len(record["actions"]) == STEPS_BEFORE_FAULT:
        FAULTS[options.fault]()
        time.sleep(120)  # Only a kill ends this player in time.
    if agents := reply.unity_input.rl_input.agent_actions[scene.brain_name].value:
        record["actions"].append([[*a.continuous_actions, *a.discrete_actions] for a in agents])
    reply = exchange(scene.exchange(None))
