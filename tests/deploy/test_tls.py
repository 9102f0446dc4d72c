import itertools

import pytest

from tests.deploy.certificates import Authority
from tests.router.bodies import messages_body, ttls_in
from warmline.errors import Misconfigured

OURS, OTHER = Authority(), Authority()
TRUST, OTHER_TRUST = {"tls_ca": OURS.pem}, {"tls_ca": OTHER.pem}


def identity(name, authority=OURS, days=1):
    secret = authority.issue(name, days=days)
    return {"tls_cert": secret["tls.crt"], "tls_key": secret["tls.key"]}


SERVICE, ROUTER = identity("assembler.test"), identity("router.test")
FROM_WINDOWS = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in (SERVICE | TRUST).items()}


@pytest.fixture
def saved(tmp_path):
    paths = (tmp_path / f"{number}.pem" for number in itertools.count())

    def save(texts):
        settings = dict(zip(texts, paths, strict=False))
        for name, path in settings.items():
            path.write_bytes(texts[name].encode())
        return settings

    return save


@pytest.mark.parametrize(
    ("service", "router", "connects"),
    [
        pytest.param(SERVICE, TRUST, True, id="TLS"),
        pytest.param(SERVICE | TRUST, ROUTER | TRUST, True, id="mutual TLS"),
        pytest.param(FROM_WINDOWS, FROM_WINDOWS, True, id="files with a BOM and CRLF"),
        pytest.param(SERVICE, {"tls_ca": OTHER.pem + OURS.pem}, True, id="two authorities"),
        pytest.param(SERVICE, {}, False, id="a router without TLS"),
        pytest.param({}, TRUST, False, id="a service without TLS"),
        pytest.param(SERVICE, OTHER_TRUST, False, id="a service of another authority"),
        pytest.param(identity("stats.test"), TRUST, False, id="a service of another name"),
        pytest.param(SERVICE | TRUST, TRUST, False, id="a router without a certificate"),
        pytest.param(
            SERVICE | TRUST, identity("r", OTHER) | TRUST, False, id="a router of another authority"
        ),
    ],
)
async def test_a_call_goes_through_only_where_both_sides_are_trusted(
    start_router, start_assembler, saved, service, router, connects
):
    await start_assembler(cluster=saved(service))
    gateway = await start_router(**saved(router))
    assert (await gateway.post(messages_body())).status_code == 200
    assert bool(ttls_in(gateway.provider.received[-1].body)) == connects


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (TRUST, "tls_cert: a service needs a certificate"),
        (SERVICE | {"tls_ca": ""}, "tls_ca: .* no PEM certificate"),
        (SERVICE | {"tls_cert": SERVICE["tls_key"]}, "tls_cert: .* no PEM certificate"),
        (SERVICE | {"tls_key": SERVICE["tls_cert"]}, "tls_key: a PEM private key"),
        (SERVICE | {"tls_key": ROUTER["tls_key"]}, "tls_key: not the key"),
        (identity("assembler.test", days=-1), "tls_cert: it expired"),
    ],
)
async def test_a_bad_file_stops_start_up_and_names_the_setting(start_assembler, saved, files, cause):
    with pytest.raises(Misconfigured, match=cause):
        await start_assembler(cluster=saved(files))
