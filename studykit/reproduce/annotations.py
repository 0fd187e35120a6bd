"""Remove the free text of a model. Exporters put stack traces and paths there, and no runtime computes with it."""

import onnx
from google.protobuf.message import Message

_ANNOTATION_FIELDS = ("doc_string", "metadata_props", "producer_name", "producer_version", "denotation")
_GRAPH_NAME = "graph"  # some exporters name a graph after its source file


def remove_annotations(message: Message) -> None:
    """Clear the annotation fields of the ONNX `message` and of every message in it, subgraphs and functions too.

    Every graph is also renamed to `_GRAPH_NAME`.
    """
    if isinstance(message, onnx.GraphProto):
        message.name = _GRAPH_NAME
    for field in message.DESCRIPTOR.fields:
        if field.name in _ANNOTATION_FIELDS:
            message.ClearField(field.name)
        elif field.message_type:
            for child in _list_children(message, field.name):
                remove_annotations(child)


def _list_children(message: Message, field_name: str) -> list[Message]:
    """Return the messages in the field `field_name` of `message`, except an unset one, which a change would set."""
    value = getattr(message, field_name)
    if isinstance(value, Message):
        return [value] if message.HasField(field_name) else []
    return list(value)
