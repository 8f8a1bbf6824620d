"""The protobuf messages in a .demo file, declared here so that mlagents-envs isn't needed."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# For each message, the number and type of the fields that we read. "[]" marks a repeated field.
_MESSAGES = {
    "Header": {"api_version": (1, "int32"), "name": (2, "bytes"), "record_count": (3, "int32")},
    "Brain": {
        "old_action_sizes": (3, "int32[]"),
        "old_is_continuous": (6, "bool"),
        "action_spec": (9, "ActionSpec"),
    },
    "ActionSpec": {"continuous_size": (1, "int32"), "branches": (3, "int32[]")},
    "Record": {"agent": (1, "Agent"), "action": (2, "Action")},
    "Agent": {
        "done": (8, "bool"),
        "is_truncated": (9, "bool"),
        "is_action_masked": (11, "bool[]"),
        "observations": (13, "Observation[]"),
    },
    "Action": {
        "old_values": (1, "float[]"),
        "continuous": (6, "float[]"),
        "discrete": (7, "int32[]"),
    },
    "Observation": {
        "shape": (1, "int32[]"),
        "is_compressed": (2, "bool"),
        "png": (3, "bytes"),
        "floats": (4, "Floats"),
        "channel_mapping": (5, "int32[]"),
        "dimension_properties": (6, "int32[]"),
        "name": (8, "bytes"),
    },
    "Floats": {"values": (1, "float[]")},
}


def _message_classes() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="demo.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            kind = declared.removesuffix("[]")
            label = kinds.LABEL_OPTIONAL if kind == declared else kinds.LABEL_REPEATED
            field = message.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, kind
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _message_classes()
Header, Brain, Record = (_CLASSES[name] for name in ("Header", "Brain", "Record"))
