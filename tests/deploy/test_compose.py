import asyncio
import re
import subprocess
import sys

import sqlalchemy as sa
import yaml

from tests.deploy.containers import (
    DEPLOY,
    Container,
    check_every_service_answers,
    check_strangers_are_refused,
)
from tests.support import MASTER_KEY
from warmline_cli.serving.wiring import SERVICES
from warmline_cli.simulator import SimulatedProvider

DOT_ENV = {"WARMLINE_MASTER_KEY": MASTER_KEY, "POSTGRES_PASSWORD": "unchecked"}


def made_by(service, folder):
    """The files that a one-off container leaves in its volume."""
    folder.mkdir(exist_ok=True)
    subprocess.run([*service["entrypoint"], *service["command"]], cwd=folder, check=True, capture_output=True)
    return {path.name: path.read_text() for path in folder.iterdir()}


async def test_the_compose_services_work_as_real_processes(postgres, names, cleanup, tmp_path):
    text = re.sub(
        r"\$\{(\w+):\?.*\}", lambda found: f'"{DOT_ENV[found[1]]}"', (DEPLOY / "compose.yaml").read_text()
    )
    compose, provider = yaml.safe_load(text), SimulatedProvider()
    services, database_url = compose["services"], postgres.new_database()
    user = services.pop("postgres")["environment"]["POSTGRES_USER"]
    example = (
        (DEPLOY / compose["configs"]["settings"]["file"]).read_text().partition("#\n")[2].replace("# ", "")
    )
    upstream = await cleanup.enter_async_context(provider.serving())
    settings = example.replace("https://relay.example.com", upstream) + "[cluster]\ndeadline_seconds = 20"
    maker = services.pop("certificate")
    certificate = made_by(maker, tmp_path / "tls")
    assert made_by(maker, tmp_path / "tls") == certificate

    running = {}
    for name, service in services.items():
        url = sa.make_url(service["environment"]["WARMLINE_DATABASE_URL"])
        assert (url.host, url.username, url.database) == ("postgres", user, user)
        keys = {"RELAY_KEY": "sk-relay"} if "env_file" in service else {}
        files = {each["target"]: settings for each in service["configs"]}
        for folder in (each.split(":")[1] for each in service["volumes"] if each.startswith("tls:")):
            files |= {f"{folder}/{file}": text for file, text in certificate.items()}
        running[name] = Container(
            tmp_path / name,
            names.add(name),
            names,
            arguments=service["command"],
            environment=keys | service["environment"] | {"WARMLINE_DATABASE_URL": database_url},
            files=files,
        )

    assert "up to date" in await running.pop("migrate").run()
    assert running.keys() == SERVICES.keys()
    await asyncio.gather(*(each.start(cleanup) for name, each in running.items() if name != "router"))
    await running["router"].start(cleanup)
    ports = [published.rpartition(":")[2] for published in services["router"]["ports"]]
    await check_every_service_answers(running["router"], ports, provider, cleanup)
    await check_strangers_are_refused(running, "{}", certificate["tls.crt"])
    assert provider.received[-1].headers["x-api-key"] == "sk-relay"
    for name, each in running.items():
        *_, script = services[name]["healthcheck"]["test"]
        check = await asyncio.create_subprocess_exec(
            sys.executable, "-c", script.replace("127.0.0.1", each.address)
        )
        assert await check.wait() == 0
