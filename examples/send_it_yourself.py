"""Has Warmline lay each turn out, and calls the provider itself. Warmline never sees the provider's key.

Usage: API_KEY=... python send_it_yourself.py PERSONA_FILE [ADDRESS [MESSAGES_URL]], then type a line a turn.
"""

import os
import sys
import time
from pathlib import Path

import grpc
import httpx

from warmline.dialects import read_reply, reply_text
from warmline.v1.assembler_pb2 import AssembleRequest, ObserveRequest
from warmline.v1.assembler_pb2_grpc import AssemblerServiceStub
from warmline.v1.common_pb2 import DIALECT_MESSAGES, ROLE_ASSISTANT, ROLE_USER, Conversation, Turn, Verdict

if len(sys.argv) < 2 or "API_KEY" not in os.environ:
    sys.exit(__doc__)

address = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:8788"
url = sys.argv[3] if len(sys.argv) > 3 else "https://api.anthropic.com/v1/messages"
headers = {
    "x-api-key": os.environ["API_KEY"],
    "anthropic-version": "2023-06-01",
    "content-type": "application/json",
}

assembler = AssemblerServiceStub(grpc.insecure_channel(address))
chat = Conversation(model="claude-sonnet-4-6", persona=Path(sys.argv[1]).read_text("utf-8"))

for line in filter(str.strip, sys.stdin):
    chat.history.append(Turn(role=ROLE_USER, text=line.strip()))
    layout = assembler.Assemble(AssembleRequest(conversation=chat, volatile=[time.ctime()]), timeout=10)

    reply = httpx.post(url, content=layout.body, headers=headers | dict(layout.headers), timeout=120)
    body, outcome = read_reply(reply.raise_for_status().content, DIALECT_MESSAGES, DIALECT_MESSAGES)
    chat.history.append(Turn(role=ROLE_ASSISTANT, text=reply_text(body, DIALECT_MESSAGES)))

    judged = assembler.Observe(ObserveRequest(receipt=layout.receipt, usage=outcome.usage), timeout=10)
    print(f"{chat.history[-1].text}  [{Verdict.Name(judged.verdict)}, read {outcome.usage.read_tokens}]")
