"""A real Prometheus on loopback, with the shipped alert rules, that scrapes a registry of this process."""

import json
import subprocess

from prometheus_client import start_http_server

from tests.support.faults import ROOT, eventually
from tests.support.servers import Server, lacking, program

ALERTS, DASHBOARD = ROOT / "deploy" / "alerts.yml", ROOT / "deploy" / "dashboard.json"


def promtool(*arguments, text=None):
    if program("promtool") is None or program("prometheus") is None:
        lacking("needs prometheus and promtool (Debian); `make servers` installs them")
    done = subprocess.run([program("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Prometheus(Server):
    def __init__(self, registry):
        promtool("check", "rules", ALERTS)
        super().__init__()
        self._target = start_http_server(0, "127.0.0.1", registry)[0]
        self.target = f"127.0.0.1:{self._target.server_port}"
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [{"job_name": "engines", "static_configs": [{"targets": [self.target]}]}],
        }
        (self.folder / "prometheus.yml").write_text(json.dumps(config))

    def command(self):
        places = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
        return [program("prometheus"), f"--web.listen-address=127.0.0.1:{self.port}", *places]

    def start(self):
        super().start()
        eventually(lambda: "Server is ready" in (self.folder / "log").read_text())

    def query(self, expression):
        """The labels of each series in the answer."""
        answer = promtool("query", "instant", "--format=json", f"http://127.0.0.1:{self.port}", expression)
        return [series["metric"] for series in json.loads(answer)]

    def wait_for_alerts(self, names, meanwhile):
        """Wait until rates can be had and these alerts are pending or firing. With no names, none may be."""

        def are_raised():
            meanwhile()
            if not self.query("count_over_time(up[5m]) > 2"):
                return False
            raised = {labels["alertname"] for labels in self.query("ALERTS")}
            return names <= raised if names else not raised

        eventually(are_raised, 90, pause=0.5)

    def empty_panels(self):
        """The queries of the dashboard that show nothing, with the scraped instance chosen."""
        dashboard = json.loads(DASHBOARD.read_text())
        (variable,) = (each for each in dashboard["templating"]["list"] if each["name"] == "instance")
        queries = [variable["query"].removeprefix("label_values(").removesuffix(", instance)")]
        queries += [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        filled = (query.replace("$instance", self.target).replace("$__rate_interval", "5m") for query in queries)
        return [query for query in filled if not self.query(query)]

    def __exit__(self, *_):
        super().__exit__()
        self._target.shutdown()
        self._target.server_close()
