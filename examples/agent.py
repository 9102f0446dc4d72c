"""An agent that looks around the current folder. Usage: API_KEY=... python agent.py QUESTION [ADDRESS]"""

import json
import os
import sys
from pathlib import Path

import grpc

from warmline.v1.common_pb2 import EFFORT_LOW, ROLE_USER, Conversation, ToolResult
from warmline.v1.router_pb2 import ConverseRequest
from warmline.v1.router_pb2_grpc import RouterServiceStub

if len(sys.argv) < 2 or "API_KEY" not in os.environ:
    sys.exit(__doc__)
key = [("x-api-key", os.environ["API_KEY"])]
router = RouterServiceStub(grpc.insecure_channel(sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:8788"))
sizes = {path.name: path.stat().st_size for path in Path().iterdir() if path.is_file()}
chat = Conversation(model="claude-sonnet-4-6", persona=f"The files here: {sorted(sizes)}", effort=EFFORT_LOW)
schema = b'{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}'
chat.tools.add(name="size", description="A file's size in bytes.", input_schema_json=schema)
chat.history.add(role=ROLE_USER, text=sys.argv[1])


def run(call):
    name = json.loads(call.input_json).get("name")
    return ToolResult(call_id=call.id, text=str(sizes.get(name, "No such file.")), is_error=name not in sizes)


for _ in range(10):
    reply = router.Converse(ConverseRequest(conversation=chat), metadata=key, timeout=300).reply
    chat.history.append(reply.turn)  # With its thinking and signatures.
    if not reply.tool_calls:
        break
    chat.history.add(role=ROLE_USER, tool_results=map(run, reply.tool_calls))
print(reply.text)
