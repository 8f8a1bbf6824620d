"""Stands in for a Unity build: it serves mlagents-envs' own mock scene over real gRPC, on loopback.

It runs under the second environment's Python, and writes what it was sent to PORT.json.
"""

import argparse
import json
import os
import signal
import struct
import sys
import time
import uuid
from pathlib import Path

import grpc
from mlagents_envs.communicator_objects.observation_pb2 import ObservationProto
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
STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
UNKNOWN = uuid.UUID(int=7)

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--mlagents-port", type=int, required=True)
parser.add_argument("--record", type=Path, required=True)
parser.add_argument("--discrete", action="store_true")
parser.add_argument("--fault", choices=FAULTS)
parser.add_argument("--statistics", action="store_true", help="Also writes to an unknown channel.")
parser.add_argument("--package", default="3.0.0")
parser.add_argument("--sensors", action="store_true", help="Adds a grid, a buffer and a goal.")
parser.add_argument("--grid", type=int, nargs="+", default=[2, 1, 1], help="The grid's shape.")
options, _ = parser.parse_known_args()

channel = grpc.insecure_channel(
    f"127.0.0.1:{options.mlagents_port}", [("grpc.enable_http_proxy", 0)]
)
scene = MockCommunicator(options.discrete)
record = {"pids": [os.getpid(), os.getppid()], "arguments": sys.argv[1:], "actions": []}


def framed(channel_id, content):
    return channel_id.bytes_le + struct.pack("<i", len(content)) + content


def decorate(output):
    """Adds to the mock scene's output what the options ask for."""
    if output.HasField("rl_initialization_output"):
        output.rl_initialization_output.package_version = options.package
    for agent in output.rl_output.agentInfos[scene.brain_name].value if options.sensors else ():
        for name, shape, extras in [
            ("Grid", options.grid, {}),
            ("Others", [1, 2], {"dimension_properties": [4, 1]}),
            ("Target", [2], {"observation_type": 1}),
        ]:
            values = {"data": [0, 1]}
            sensor = ObservationProto(name=name, shape=shape, float_data=values, **extras)
            agent.observations.append(sensor)
    if options.statistics:
        output.rl_output.side_channel = framed(UNKNOWN, b"hello")
        for aggregation, tag in enumerate([b"Port/Mean", b"Port/Last", b"Port/Sum", b"Port/All"]):
            content = struct.pack(
                f"<i{len(tag)}sfi", len(tag), tag, options.mlagents_port, aggregation
            )
            output.rl_output.side_channel += framed(STATISTICS, content)


def exchange(output):
    (options.record / f"{options.mlagents_port}.json").write_text(json.dumps(record))
    if output is not None:
        decorate(output)
    message = UnityMessageProto(header={"status": 200}, unity_output=output)
    return UnityToExternalProtoStub(channel).Exchange(message, timeout=120, wait_for_ready=True)


start = exchange(scene.initialize(None)).unity_input.rl_initialization_input
record |= {"seed": start.seed, "num_areas": start.num_areas, "side_channel": "", "resets": 0}
reply = exchange(None)
while reply.header.status == 200:
    record["side_channel"] += reply.unity_input.rl_input.side_channel.hex()
    record["resets"] += reply.unity_input.rl_input.command == 1
    if options.fault and len(record["actions"]) == STEPS_BEFORE_FAULT:
        FAULTS[options.fault]()
        time.sleep(120)  # Only a kill ends this player in time.
    if agents := reply.unity_input.rl_input.agent_actions[scene.brain_name].value:
        record["actions"].append([[*a.continuous_actions, *a.discrete_actions] for a in agents])
    reply = exchange(scene.exchange(None))
