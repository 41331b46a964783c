"""`epp render`: configurations for proxies that users run themselves."""

from cyclopts import App

app = App(name="render")
app.command("epp.proxies.standalone:render", name="envoy", help="Print an Envoy configuration for `epp serve`.")
app.command(
    "epp.proxies.agentgateway:render", name="agentgateway", help="Print an agentgateway configuration for `epp serve`."
)
