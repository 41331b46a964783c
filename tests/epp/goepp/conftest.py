import pytest

from routing.config.schema import to_plain
from tests.support.exchange import Desk
from tests.support.go_configs import translated


@pytest.fixture
def desk_for():
    """A picker that runs an EndpointPickerConfig. The objective `batch` may be shed."""

    def desk_for(go_config, specs=2, **settings):
        config = to_plain(translated(go_config))
        [pool] = config["pools"]
        blocks = {block: pool[block] for block in ("traffic", "queue", "kvOffload")}
        return Desk(specs, config, objectives={"batch": -1}, **blocks | settings)

    return desk_for
