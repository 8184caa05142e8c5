"""Protocol buffer classes from a short table of fields, so that TensorFlow is not needed."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from ..storage.failures import MalformedDataError


def build_message_classes(messages: Mapping[str, str]) -> Any:
    """Build classes from comma-separated `NUMBER NAME TYPE` fields. `TYPE*` is repeated."""
    file = descriptor_pb2.FileDescriptorProto(name="messages.proto", syntax="proto3")
    for name, fields in messages.items():
        descriptor = file.message_type.add(name=name)
        for number, field_name, type_name in map(str.split, fields.split(",")):
            field = descriptor.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if type_name.endswith("*") else field.LABEL_OPTIONAL
            if (type_name := type_name.removesuffix("*")) in messages:
                field.type, field.type_name = field.TYPE_MESSAGE, type_name
            else:
                field.type = getattr(field, f"TYPE_{type_name.upper()}")
    file_descriptor = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    descriptors = file_descriptor.message_types_by_name.items()
    return SimpleNamespace(
        **{
            name: message_factory.GetMessageClass(message_type)
            for name, message_type in descriptors
        }
    )


def parse_protobuf(message_class: Any, data: bytes) -> Any:
    try:
        return message_class.FromString(data)
    except message.DecodeError:
        raise MalformedDataError(
            f"a record does not parse as {message_class.DESCRIPTOR.name}"
        ) from None
