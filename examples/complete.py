"""Asks Warmline over gRPC. Usage: API_KEY=... python complete.py [ADDRESS]"""

import os
import sys

import grpc

from warmline.v1.common_pb2 import ROLE_USER, Conversation, Turn
from warmline.v1.router_pb2 import ConverseRequest
from warmline.v1.router_pb2_grpc import RouterServiceStub

router = RouterServiceStub(grpc.insecure_channel(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:8788"))
chat = Conversation(model="claude-sonnet-4-6", persona="You are Mira, a patient tutor.")
chat.history.append(Turn(role=ROLE_USER, text="What shall we study today?"))
chat.volatile.append("It is Tuesday, 09:15.")
key = [("x-api-key", os.environ.get("API_KEY") or sys.exit(__doc__))]
reply = router.Converse(ConverseRequest(conversation=chat), metadata=key, timeout=120).reply
print(reply.text)
