import pytest

from epp.kube.api import Api
from tests.support.kube import Wire, api_server
from tests.support.stack import model_servers


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kube")) as server:
        yield server


@pytest.fixture
def namespace(server):
    return server.namespace()


@pytest.fixture
async def connect(monkeypatch):
    """Makes a client in this process, from the environment that a child process would be given."""
    clients = []

    def connect(environment, **options):
        for name in "KUBECONFIG", "NAMESPACE":
            monkeypatch.setenv(name, environment[name])
        clients.append(Api(**options))
        return clients[-1]

    yield connect
    for client in clients:
        await client.aclose()


@pytest.fixture
async def wire(server):
    wire = Wire(server)
    await wire.open()
    yield wire
    wire.cut()


@pytest.fixture
def model(namespace):
    """A model server that is also the namespace's one pod."""
    with model_servers() as [model]:
        namespace.pod("model", model.host, {"revision": "v1"})
        yield model
