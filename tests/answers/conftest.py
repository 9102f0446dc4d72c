import os

import pytest

from tests.answers.client import Client
from warmline.settings.answers import AnswerSettings
from warmline.v1 import answers_pb2
from warmline.v1.answers_pb2_grpc import AnswersServiceStub
from warmline_answers.service import Answers


@pytest.fixture(scope="session")
def embedder():
    from huggingface_hub.errors import LocalEntryNotFoundError

    from warmline_answers.semantic.embedder import Embedder

    model = AnswerSettings().embedding_model
    try:
        loaded = Embedder(model)
    except LocalEntryNotFoundError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{model} is not downloaded, and the Hugging Face Hub cannot be reached")
    with pytest.MonkeyPatch.context() as patch:  # Loading takes seconds, so every replica shares this one.
        patch.setattr(
            "warmline_answers.semantic.cache.Embedder",
            lambda name: loaded if name == model else Embedder(name),
        )
        yield loaded


@pytest.fixture
def start_replica(start_runtime, serve_rpc):
    """Each call starts one more replica of the service, and returns a client of its stub."""

    async def start(database_url=None, clock=None, **answers):
        runtime = await start_runtime(clock=clock, database_url=database_url, answers=answers)
        descriptor = answers_pb2.DESCRIPTOR.services_by_name["AnswersService"]
        return Client(AnswersServiceStub(await serve_rpc(runtime, descriptor, Answers(runtime))), runtime)

    return start
