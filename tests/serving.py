"""Small stored runs, and servers for them on loopback, in this process."""

import threading
from contextlib import contextmanager

import httpx
import yaml

import heddle
from heddle.predict.serve.command import bound_socket, make_server
from heddle.predict.serve.service import Service
from heddle.predict.serve.settings import Limits, ServeSettings
from tests.worlds import make_world

TASKS = ("node", "forecast", "link", "link_forecast", "edge_label")


def write_world(world, folder):
    folder.mkdir(parents=True, exist_ok=True)
    spec = {"predict": world.predict}
    for part, entries in (("nodes", world.nodes), ("edges", world.edges)):
        spec[part] = {name: keys | {"file": f"{name}.csv"} for name, keys in entries.items()}
        for name in entries:
            world.tables[name].to_csv(folder / f"{name}.csv", index=False)
    (folder / "graph.yaml").write_text(yaml.safe_dump(spec))
    return folder / "graph.yaml"


def train_world(name, folder, **keys):
    """The run goes to `folder/run`, and its tables to `folder/data`. The timed table `main` joins
    users to items."""
    path = write_world(make_world(name, 0), folder / "data")
    short = {"trainer.max_steps": 2, "model.hidden_channels": 8, "report.enabled": False}
    places = {"data": "tables", "data.path": path, "run_dir": folder / "run"}
    return heddle.train(tracking="none", **short | places | keys).run_dir


@contextmanager
def serving(run_dir, token="", **limits):
    """A client, with the server's `service` as an attribute."""
    settings = ServeSettings(str(run_dir), port=0, limits=Limits(**limits))
    with bound_socket(settings, token) as listener, Service(settings) as service:
        listener.listen()
        server = make_server(service, token)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
                client.service = service
                yield client
        finally:
            server.should_exit = True
            thread.join()
